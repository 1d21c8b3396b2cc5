"""The child process that holds LanceDB and the models. The gateway imports none of it."""
