"""From a model to its outputs and its speed, here or on another device."""
