"""Horovod with tf.keras 2, resuming from its last checkpoint. With REHEARSE=1, rank 1 freezes in the first attempt."""

import os
import time

import horovod.tensorflow.keras as hvd
import tensorflow as tf
from sklearn.datasets import load_digits

from stallguard import StallGuardCallback

guard = StallGuardCallback()  # before hvd.init(), so that it is watched too
hvd.init()
images, labels = load_digits(return_X_y=True)
each = len(labels) // hvd.size()  # the same for every rank, or the shortest leaves the others waiting
shard = slice(hvd.rank() * each, (hvd.rank() + 1) * each)

model = tf.keras.Sequential([tf.keras.Input((64,)), tf.keras.layers.Dense(10, activation="softmax")])
model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.legacy.Adam()), "sparse_categorical_crossentropy")
first_epoch = 0
if latest := tf.train.latest_checkpoint("checkpoints"):
    model.load_weights(latest)
    first_epoch = int(latest.rpartition("-")[2])
    print(f"resuming at epoch {first_epoch}", flush=True)


def rehearse(batch, logs):
    if os.environ.get("REHEARSE") and (first_epoch, int(model.optimizer.iterations), hvd.rank()) == (0, 70, 1):
        time.sleep(10**6)


callbacks = [guard, hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
callbacks.append(tf.keras.callbacks.LambdaCallback(on_batch_end=rehearse))
if hvd.rank() == 0:
    callbacks.append(tf.keras.callbacks.ModelCheckpoint("checkpoints/epoch-{epoch}", save_weights_only=True))
model.fit(images[shard] / 16, labels[shard], initial_epoch=first_epoch, epochs=4, verbose=0, callbacks=callbacks)
