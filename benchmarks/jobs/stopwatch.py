"""A run that times its own wait for data, and prints that share of its training time."""

import os
import time

import numpy

from stallguard import StallGuardCallback

WAIT, STEPS = float(os.environ["WAIT"]), 400
waited, began = 0.0, None


def batches(inputs, labels):
    global waited, began
    for number in range(STEPS):
        asked = time.perf_counter()
        began = asked if number == 10 else began
        time.sleep(WAIT)
        waited += time.perf_counter() - asked if began else 0
        yield inputs, labels
    print("stopwatch", waited / (time.perf_counter() - began))


images, labels = numpy.ones((512, 64), "float32"), numpy.ones(512, "int64")
if os.environ["FRAMEWORK"] == "Lightning":
    import torch
    from lightning.pytorch.loggers import CSVLogger

    from support import digits

    class SlowLogger(CSVLogger):
        """Its time lies between the same two hooks as the fetch."""

        def log_metrics(self, metrics, step=None):
            time.sleep(0.01)

    model = digits.Classifier()
    model.step_seconds = 0.03
    trainer = digits.trainer(max_epochs=1, logger=SlowLogger("."), log_every_n_steps=1)
    trainer.fit(model, batches(torch.tensor(images), torch.tensor(labels)))
else:
    import keras

    layers = [keras.layers.Dense(width) for width in (768, 768, 10)]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = batches(images, labels)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        # With prefetching, the generator's own time would not be the time that the step waits.
        signature = (tf.TensorSpec(images.shape, "float32"), tf.TensorSpec(labels.shape, "int64"))
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        data = tf.data.Dataset.from_generator(lambda: batches(images, labels), output_signature=signature)
        data = data.with_options(options)
    model.fit(data, shuffle=False, verbose=0, callbacks=[StallGuardCallback()])
