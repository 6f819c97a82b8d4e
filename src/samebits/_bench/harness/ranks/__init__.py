"""Running a kernel on several ranks of torch.distributed.

Ranks answer calls with a worker's messages. Those go through a store, which reaches other hosts
and still works when a process group is stuck.
"""
