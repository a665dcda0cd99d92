"""One long fit that runs a block of steps each time it is asked, and answers with the seconds that a step took."""

import os
import time
from multiprocessing.connection import Client

from sklearn.datasets import load_digits
from tools import callbacks

WARM_UP, TIMED = 10, 50
images, labels = load_digits(return_X_y=True)
images, labels = (images[:64] / 16).astype("float32"), labels[:64]


class Turns:
    """The machine's speed drifts within seconds, so the tools take turns that are far shorter."""

    def __init__(self):
        self.driver = Client(os.environ["DRIVER"])
        self.driver.send(os.getpid())
        self.driver.recv()
        self.what, self.in_hooks, self.began, self.steps = "step", 0.0, 0.0, 0

    def clock(self):
        return self.in_hooks if self.what == "hooks" else time.perf_counter()

    def step(self):
        self.steps += 1
        if self.steps == WARM_UP:
            self.began = self.clock()
        elif self.steps == WARM_UP + TIMED:
            self.driver.send((self.clock() - self.began) / TIMED)
            self.what, self.steps = self.driver.recv(), 0


def fit_lightning():
    import torch
    from lightning.pytorch.trainer import call

    from support import digits

    dispatch = call._call_callback_hooks

    def timed_dispatch(*arguments, **options):
        began = time.perf_counter()
        dispatch(*arguments, **options)
        turns.in_hooks += time.perf_counter() - began

    class Model(digits.Classifier):
        def training_step(self, batch, batch_idx):
            turns.step()
            call._call_callback_hooks = timed_dispatch if turns.what == "hooks" else dispatch
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    loader = torch.utils.data.DataLoader([(torch.tensor(images), torch.tensor(labels))] * 10**6, batch_size=None)
    model = Model()
    model.configure_optimizers()  # its first call imports much of torch
    turns = Turns()
    digits.trainer(callbacks=callbacks(digits.lightning.Callback)).fit(model, loader)


def fit_keras():
    import keras
    import tensorflow as tf

    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, activation="softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    data = tf.data.Dataset.from_tensors((images, labels)).repeat(10**6)
    turns = Turns()

    class Gate(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            turns.step()

    model.fit(data, shuffle=False, verbose=0, callbacks=[Gate(), *callbacks(keras.callbacks.Callback)])


{"Lightning": fit_lightning, "Keras": fit_keras}[os.environ["FRAMEWORK"]]()
