"""Dynamic batching: the images that arrive during one batch form the next."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import torch

from salnet.data.images.loading import Source
from salnet.features.encoding import raise_if_error
from salnet.serving.predictor import Prediction, Predictor

type _Job = tuple[Source, Future[Prediction]]


class Batcher:
    """Runs `predictor` on one thread, and calls `on_batch` with the size of each batch."""

    def __init__(self, predictor: Predictor, on_batch: Callable[[int], None]) -> None:
        self._predictor, self._on_batch = predictor, on_batch
        self._jobs: deque[_Job] = deque()
        self._executor = ThreadPoolExecutor(1)

    def submit(self, image: Source) -> Future[Prediction]:
        """Queue `image`. The caller bounds the queue."""
        future: Future[Prediction] = Future()
        future.set_running_or_notify_cancel()  # from now on it cannot be cancelled
        self._jobs.append((image, future))
        self._executor.submit(self._run_next_batch)
        return future

    def _run_next_batch(self) -> None:
        count = len(self._jobs)
        if self._predictor.model.device.type == "cpu" and count > torch.get_num_threads():
            count -= count % torch.get_num_threads()  # each image takes a thread: leave none idle
        if count:
            self._on_batch(count)
            self._run_batch([self._jobs.popleft() for _ in range(count)])

    def _run_batch(self, jobs: list[_Job]) -> None:
        try:
            batches = self._predictor.predict([image for image, _ in jobs], low_latency=True)
            for (_, future), result in zip(jobs, chain.from_iterable(batches), strict=True):
                future.set_result(raise_if_error(result))
        except Exception as error:
            for image, future in (job for job in jobs if not job[1].done()):
                if len(jobs) == 1:
                    future.set_exception(error)
                else:  # retry each alone, so that only the cause fails
                    self._run_batch([(image, future)])
