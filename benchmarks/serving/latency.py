"""What the server adds to a policy's own time, for one 480x640 camera over loopback.

    python -m benchmarks.serving.latency

It is each round trip, from the client's dict of arrays to its actions, less the time in the policy that the reply
states. That time is printed beside a direct call's, to show that it hides none of the server's work. The last row is
the same client against a bare `websockets` server, which answers without decoding anything.
"""

import argparse
import asyncio
import multiprocessing
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.asyncio.server import serve

from benchmarks.serving.launch import CAMERA, N_JOINTS, STATE, save_small_policy, served
from lerobot_like.scripts.common.command import _tune_memory
from lerobot_like.serving import protocol

_N_UNTIMED = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    n_requests = parser.parse_args().requests
    _tune_memory()  # As in the server. Otherwise this side may fault in fresh pages for each image.
    generator = np.random.default_rng(0)
    frames = generator.integers(256, size=(8, 480, 640, 3), dtype=np.uint8)
    observations = [{CAMERA: frame, STATE: generator.random(N_JOINTS, np.float32)} for frame in frames]
    with tempfile.TemporaryDirectory() as scratch:
        policy = save_small_policy(Path(scratch, "policy"), (48, 64), resize_inputs=True)
        direct_ms, _ = timed(policy.predict_action_chunk, observations, n_requests // 4)
        with served(Path(scratch, "policy"), "--policy.device=cpu") as (url, _):
            total_ms, replies = timed(WebsocketClientPolicy(url).infer, observations, n_requests)
    policy_ms = np.array([reply["server_timing"]["infer_ms"] for reply in replies])
    rows = {
        "The policy, called directly": direct_ms,
        "The policy, in the server": policy_ms,
        "The round trip from openpi's client": total_ms,
        "What the server, the client and the socket add": total_ms - policy_ms,
        "The round trip to a server that does nothing": bare_round_trips(observations, n_requests),
    }
    print("| | Median | 99th percentile |\n|---|---|---|")
    for name, times in rows.items():
        print(f"| {name} | {np.median(times):.2f} ms | {np.percentile(times, 99):.2f} ms |")


def bare_round_trips(observations: list[dict], n_requests: int) -> np.ndarray:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve_nothing, args=(listener,), daemon=True)
        server.start()
        times, _ = timed(WebsocketClientPolicy(*listener.getsockname()).infer, observations, n_requests)
    server.terminate()
    return times


def serve_nothing(listener: socket.socket) -> None:
    async def talk(connection) -> None:
        await connection.send(empty := protocol.pack({}))
        async for _ in connection:
            await connection.send(empty)

    async def main() -> None:
        await (await serve(talk, sock=listener, compression=None, max_size=None)).serve_forever()

    _tune_memory()
    asyncio.run(main())


def timed(call, observations: list[dict], n_calls: int) -> tuple[np.ndarray, list]:
    times, results = [], []
    for index in range(_N_UNTIMED + n_calls):
        started = time.perf_counter()
        results.append(call(observations[index % len(observations)]))
        times.append(1000 * (time.perf_counter() - started))
    return np.array(times[_N_UNTIMED:]), results[_N_UNTIMED:]


if __name__ == "__main__":
    main()
