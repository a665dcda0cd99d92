"""Fine-tunes a small public model with a Hugging Face Trainer. Name another model or a folder as the argument."""

import sys

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from stallguard import StallGuardCallback

name = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
texts = [
    {**tokenizer(f"the loss went {way} at step {step}"), "labels": int(way == "up")}
    for step in range(40)
    for way in ("up", "down")
]
trainer = Trainer(
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=2),
    TrainingArguments("fine_tuned", num_train_epochs=2, eval_strategy="epoch", report_to=[]),
    train_dataset=texts[:64],
    eval_dataset=texts[64:],
    processing_class=tokenizer,
    callbacks=[StallGuardCallback()],
)
trainer.train()
