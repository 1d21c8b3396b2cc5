"""What the `file:*` tools run inside the box. `globs` and `regexes` serve other tools too."""
