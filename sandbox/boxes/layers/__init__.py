"""Boxes whose root is a stack of directories: an image's layers, a checkpoint's, then their own."""
