"""The runtimes that run models, a module each."""
