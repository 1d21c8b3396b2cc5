"""What runs in a container as well as on the gateway: Python 3.8, standard library only."""
