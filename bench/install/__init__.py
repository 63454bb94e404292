"""Build and install Horovod against a current torch."""
