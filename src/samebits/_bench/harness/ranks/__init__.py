"""Running a kernel on several ranks of torch.distributed.

The process that measures holds a `team.Team`, which posts each schedule to the ranks' mailboxes and
waits for their replies. `launch` starts the ranks, unless they are a user's own group (`joined`).
"""
