"""Usage, under torchrun: main.py BACKEND DEVICE FOLDER"""

import capacities  # noqa: F401
import exchanges  # noqa: F401
import graphs  # noqa: F401
import harness
import mishaps
import replicas  # noqa: F401
import rules  # noqa: F401
import saving  # noqa: F401
import serving  # noqa: F401
import states  # noqa: F401
import torch.distributed as dist
import training  # noqa: F401
import with_stores  # noqa: F401

harness.start()
harness.run_checks()
if dist.get_world_size() == 4 and harness.BACKEND == "gloo":
    mishaps.run()
dist.destroy_process_group()
