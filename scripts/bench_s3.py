"""Times a job from S3 to S3, with and without a delay on each request. Writes s3.json.

The server is SeaweedFS on loopback, whose `weed` must be on the PATH. Both runs go through the same proxy. The job is a
Gaussian of sigma 2 with default settings, and its outputs are verified.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
import threading
from pathlib import Path

import measure
import s3fs
import sample

import haloconv as hc
from haloconv.inspecting.verify import verify_job

sys.path.append(str(Path(__file__).parent.parent))
from tests.s3 import seaweed

DELAY_SECONDS = 0.03


async def relay(reader, writer, delay):
    """Everything arrives later by `delay`, at its own pace."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay + 0.01, writer.close)


def start_proxy(port, delay):
    """Returns its own port. It ends with this process."""

    async def connected(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(relay(client_reader, server_writer, delay), relay(server_reader, client_writer, 0))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connected, "127.0.0.1", 0, limit=1 << 20))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--side", type=int, default=1024, help="of the volume's 512 planes")
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as name, seaweed(Path(name)) as options:
        sample.make_volume(Path(name, "in.zarr"), (512, arguments.side, arguments.side), (128,) * 3)
        s3fs.S3FileSystem(**options).put(f"{name}/in.zarr", "bucket/in.zarr", recursive=True)
        for delay in (0, DELAY_SECONDS):
            port = start_proxy(int(options["endpoint_url"].rpartition(":")[2]), delay)
            place = {"storage_options": {**options, "endpoint_url": f"http://127.0.0.1:{port}"}}
            job = {
                "input": {"path": "s3://bucket/in.zarr", **place},
                "steps": [{"gaussian": {"sigma": 2}}],
                "output": {"path": f"s3://bucket/out-{port}.zarr", "dtype": "uint16", **place},
            }
            report = hc.run(job).to_dict()
            if problems := verify_job(hc.Job.load(job), 4).problems:
                raise SystemExit(problems[0])
            kept = ("seconds", "startup_seconds", "voxels_per_second", "stage_seconds")
            results[f"{delay * 1000:g} ms"] = figures = {key: report[key] for key in kept}
            print(f"{delay * 1000:g} ms", json.dumps(figures), flush=True)
    measure.save(arguments.out, "s3", results)


if __name__ == "__main__":
    main()
