"""A stand-in for `gcloud compute tpus tpu-vm`, whose hosts are the folders $HOSTS/TPU/WORKER.

It follows the real command's source. It needs a zone and a READY TPU, and refuses unknown flags. It runs a command on
all workers at once, each in its home folder and without the caller's environment. It waits until their output is
closed, goes on when one fails, and exits with the first failure's code. It repeats a command that ends with ssh's 255,
and chats on stderr. A file `flaky` makes a worker's connection break once after each command, and `gone` always before.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for word in ("compute", "tpus", "tpu-vm"):
    parser.add_argument(word, choices=[word])
actions = parser.add_subparsers(dest="action", required=True)
describe, ssh, scp = (actions.add_parser(name, allow_abbrev=False) for name in ("describe", "ssh", "scp"))
scp.add_argument("source")
for each in (describe, ssh, scp):
    each.add_argument("tpu")
for each in (ssh, scp):
    each.add_argument("--worker", default="0", choices=["0", "all"])
describe.add_argument("--format", required=True)
ssh.add_argument("--command", required=True)
ssh.add_argument("--ssh-flag", action="append")


def on_worker(home):
    environment = {"HOME": str(home), "PATH": f"{home.parents[1]}/host-bin:/usr/bin:/bin"}
    for attempt in range(10):
        if not (home / "gone").exists():
            command = ["bash", "-c", arguments.command]
            done = subprocess.run(command, cwd=home, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode != 255 and (attempt or not (home / "flaky").exists()):
                os.write(1, done.stdout)
                os.write(2, done.stderr)
                return done.returncode
        print("Retrying: SSH command error: [/usr/bin/ssh] exited with return code [255].", file=sys.stderr)
    return 255


if __name__ == "__main__":
    arguments = parser.parse_args()
    name, _, target = arguments.tpu.partition(":")
    tpu = Path(os.environ["HOSTS"], name)
    if not os.environ.get("CLOUDSDK_COMPUTE_ZONE"):
        sys.exit("ERROR: The required property [zone] is not currently set.")
    if not tpu.is_dir():
        sys.exit(f"ERROR: NOT_FOUND: Resource '{name}' was not found")
    state = (tpu / "state").read_text() if (tpu / "state").exists() else "READY"
    homes = sorted(tpu.glob("[0-9]"))
    if arguments.action == "describe":
        addresses = ";".join(f"192.0.2.{home.name}" for home in homes)
        fields = {"state": state, "networkEndpoints[].ipAddress": addresses, "acceleratorConfig.topology": "2x4"}
        print({f"value({field})": value for field, value in fields.items()}[arguments.format])
        sys.exit()
    if state != "READY":
        sys.exit(f'ERROR: This TPU has terminal state "{state}", so it cannot be used anymore.')
    homes = homes if arguments.worker == "all" else homes[:1]
    print(*(f"SSH: Attempting to connect to worker {home.name}..." for home in homes), sep="\n", file=sys.stderr)
    if arguments.action == "scp":
        for home in homes:
            shutil.copy(arguments.source, home / target)
        sys.exit()
    with ThreadPoolExecutor(len(homes)) as pool:
        sys.exit(next(filter(None, list(pool.map(on_worker, homes))), 0))
