"""A healthy Keras run, on whichever backend KERAS_BACKEND names."""

import keras
from sklearn.datasets import load_digits

from stallguard import StallGuardCallback

images, labels = load_digits(return_X_y=True)
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, activation="softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(images / 16, labels, epochs=3, validation_split=0.2, callbacks=[StallGuardCallback(abort_after=600)])
