"""For a script that runs on two gloo ranks, in a client's environment."""

import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist


def on_two_ranks(main):
    if len(sys.argv) > 1:
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(sys.argv[2]))
        torch.manual_seed(0)
        main()
        dist.destroy_process_group()
        return
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [
            subprocess.Popen([sys.executable, sys.argv[0], f"{folder}/store", rank], env=environment) for rank in "01"
        ]
        sys.exit(any([each.wait() for each in ranks]))
