"""Runs a short fit each time it is asked, and answers with the seconds that a step took."""

import os
import time
from multiprocessing.connection import Client

from sklearn.datasets import load_digits
from tools import callbacks

STEPS, WARM_UP = 1000, 50
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")


def lightning_fits():
    import torch
    from lightning.pytorch.trainer import call

    from support import digits

    dispatch, marks, in_hooks = call._call_callback_hooks, {}, [0.0]

    def timed_dispatch(*arguments, **options):
        began = time.perf_counter()
        dispatch(*arguments, **options)
        in_hooks[0] += time.perf_counter() - began

    class Model(digits.Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx in (WARM_UP, WARM_UP + STEPS):
                marks[batch_idx] = time.perf_counter(), in_hooks[0]
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    batches = [(torch.tensor(images[:64]), torch.tensor(labels[:64]))] * (WARM_UP + STEPS + 2)
    loader, model = torch.utils.data.DataLoader(batches, batch_size=None), Model()

    def fit(what):
        call._call_callback_hooks = timed_dispatch if what == "hooks" else dispatch
        digits.trainer(callbacks=callbacks(digits.lightning.Callback), max_epochs=1).fit(model, loader)
        return (marks[WARM_UP + STEPS][what == "hooks"] - marks[WARM_UP][what == "hooks"]) / STEPS

    return fit


def keras_fits():
    import keras
    import tensorflow as tf

    tf.config.threading.set_inter_op_parallelism_threads(1)
    layers = [keras.layers.Dense(256, activation="relu"), keras.layers.Dense(10, activation="softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    data = tf.data.Dataset.from_tensors((images[:64], labels[:64])).repeat(STEPS)

    def fit(what):
        chosen = callbacks(keras.callbacks.Callback)
        began = time.perf_counter()
        model.fit(data, shuffle=False, verbose=0, callbacks=chosen)
        return (time.perf_counter() - began) / STEPS

    return fit


fit = {"Lightning": lightning_fits, "Keras": keras_fits}[os.environ["FRAMEWORK"]]()
fit("step")
with Client(os.environ["DRIVER"]) as driver:
    driver.send(os.getpid())
    while True:
        driver.send(fit(driver.recv()))
