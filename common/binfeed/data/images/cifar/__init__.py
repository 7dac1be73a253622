"""CIFAR-10 and CIFAR-100, in every form that they come in."""
