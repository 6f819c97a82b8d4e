"""The op `function`: any function of example arguments, some of which have a batch axis."""
