"""All that runs inside the training process."""
