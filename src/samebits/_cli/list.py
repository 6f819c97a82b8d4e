"""The command `samebits list`."""


def command() -> None:
    """Show the ops, kernels, checks and suites."""
    from samebits._bench.adapters.registry import registered
    from samebits._core.records.environment import pick_device
    from samebits._report.catalogue import show_catalogue

    show_catalogue(registered(), pick_device(None))
