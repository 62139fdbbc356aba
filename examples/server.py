"""A small inference server: two workers, each with a CUDA graph for 32 batch sizes of a model of 60 layers.

    tl-trace run --paused examples/server.py
    tl-trace record PID --seconds 5 -o window.tltrace      # in another shell
    kill PID

It makes up its own requests. With --stdin it serves those that it reads, a line of `BATCH STEPS` each.
Without a GPU it runs the same layers on the CPU, with no graphs.
"""

import argparse
import multiprocessing
import random
import signal
import sys

import tilelang
import tilelang.language as T
import torch

LAYERS, WORKERS, BATCH_SIZES = 60, 2, range(8, 257, 8)
rows = T.dynamic("rows")


def rms_norm(width, threads):
    @T.prim_func
    def rms_norm(X: T.Tensor((rows, width), "float32"), Y: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows, threads=threads) as row:
            thread = T.get_thread_binding() if threads > 1 else 0
            total = T.alloc_local((1,), "float32")
            total[0] = 0.0
            for i in T.serial(width):
                total[0] += X[row, i] * X[row, i]
            for i in T.serial(thread, width, threads):
                Y[row, i] = X[row, i] / T.sqrt(total[0] / width + 1e-6)

    return rms_norm


def residual(width, threads):
    @T.prim_func
    def residual(X: T.Tensor((rows, width), "float32"), Y: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows, threads=threads) as row:
            thread = T.get_thread_binding() if threads > 1 else 0
            for i in T.serial(thread, width, threads):
                X[row, i] += Y[row, i]

    return residual


class Model:
    """Each layer is a norm in TileLang, a matrix product in torch, and a sum in TileLang."""

    def __init__(self, device, layers=LAYERS, batch_sizes=BATCH_SIZES):
        on_gpu = device != "cpu"
        width, threads, target = (256, 128, "cuda") if on_gpu else (16, 1, "c")
        self.norm, self.add = (tilelang.compile(each(width, threads), target=target) for each in (rms_norm, residual))
        self.weights = torch.randn(layers, width, width, device=device) / width
        self.state, self.normed, self.product = torch.ones(3, max(batch_sizes), width, device=device)
        self.graphs = {}
        self.forward(max(batch_sizes))
        for batch in batch_sizes if on_gpu else ():
            self.graphs[batch] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[batch]):
                self.forward(batch)

    def forward(self, batch):
        state, normed, product = self.state[:batch], self.normed[:batch], self.product[:batch]
        state.fill_(1)
        for weight in self.weights:
            self.norm(state, normed)
            torch.mm(normed, weight, out=product)
            self.add(state, product)

    def step(self, batch):
        if self.graphs:
            self.graphs[batch].replay()
        else:
            self.forward(batch)


def work(number, connection):
    device = "cpu"
    if torch.cuda.is_available():
        torch.cuda.set_device(device := f"cuda:{number % torch.cuda.device_count()}")
    model = Model(device)
    while True:
        connection.send(model.state[0].sum().item())
        batch, steps = connection.recv()
        for _ in range(steps):
            model.step(batch)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--stdin", action="store_true", help="serve the requests on standard input")
    parser.add_argument("--start-method", default="spawn", choices=multiprocessing.get_all_start_methods())
    args = parser.parse_args()
    context, connections = multiprocessing.get_context(args.start_method), []
    for number in range(WORKERS):
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(number, theirs), daemon=True).start()  # Python ends these with SIGTERM
        theirs.close()
        connections.append(ours)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    print("ready", *(connection.recv() for connection in connections), flush=True)
    made_up = iter(lambda: f"{random.choice(BATCH_SIZES)} 10", None)
    for request in sys.stdin if args.stdin else made_up:
        for connection in connections:
            connection.send(tuple(map(int, request.split())))
        answers = [connection.recv() for connection in connections]
        if args.stdin:
            print("answer", *answers, flush=True)


if __name__ == "__main__":
    main()
