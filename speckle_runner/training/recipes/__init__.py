"""The examples, loss and validation of each trainable network."""
