"""Batches made by Ray actors on any machine, and copied once into this host's slots."""

import pickle
from collections import OrderedDict, defaultdict
from time import monotonic
from typing import Any

import cloudpickle
import ray

from pinlane.errors import WorkerError
from pinlane.loader.delivery.deliver import Delivery
from pinlane.loader.executors import ray_cluster
from pinlane.loader.executors.base import Suspect, Task
from pinlane.loader.executors.pool import Worker
from pinlane.loader.executors.ray_cluster import PATIENCE_SECONDS, Reservation, WorkerResources
from pinlane.loader.executors.ray_receiver import Actor, Arrival, Destination, Receiver
from pinlane.loader.executors.slots import SlotWorkers
from pinlane.loader.options import Options
from pinlane.loader.resume.epoch import WorkerEpoch
from pinlane.loader.stats import Recorder
from pinlane.loader.worker.maker import WorkerJob
from pinlane.loader.worker.messages import pack_indices
from pinlane.loader.worker.remote import MISSING_MODULE, RemoteWorker
from pinlane.loader.worker.shipping import dump_job
from pinlane.system import forks
from pinlane.system.warn import warn

_WORKER: Any = ray.remote(RemoteWorker)
_MOST_CALLS = 2**16  # at once; every request must reach the loop
_LOOK_SECONDS = 1.0  # how often workers that have not started are asked after
_SHORTEST_WAIT_SECONDS = 0.1  # news ends a wait anyway, and waking for none costs the loop's thread


class RayExecutor(SlotWorkers):
    """Each worker is an actor. Ray's own retries stay off: the scheduler does the restarts."""

    is_local = False

    def __init__(
        self, options: Options, delivery: Delivery, recorder: Recorder, keepers: dict[Any, Any]
    ) -> None:
        """`keepers` holds the actors that keep the nodes' caches from one epoch to the next."""
        super().__init__(options, delivery, recorder)
        ray_cluster.connect()
        self._keepers = keepers
        self._resources = WorkerResources(options.extra.ray_options)
        self._job: Any = None  # the pickled job, in the object store
        self._by_actor: dict[Actor, Worker] = {}
        self._by_load = defaultdict[int, OrderedDict[Worker, None]](OrderedDict)
        self._unused: list[Reservation] = []
        self._next_look = 0.0
        self._receiver = Receiver()
        try:
            self._reserve_first()
        except BaseException:
            self.stop()
            raise

    def poll(self, seconds: float) -> None:
        self._receiver.wait(seconds and max(seconds, _SHORTEST_WAIT_SECONDS))

    def collect(self, news: None) -> list[Task]:
        done: list[Task] = []
        arrivals = self._receiver.arrivals
        while arrivals:
            actor, reply, grant, error = arrivals.popleft()
            if (worker := self._by_actor.get(actor)) is None:  # it has been lost or replaced
                continue
            if reply is None:
                del self._by_actor[actor]
                remedy = MISSING_MODULE if "ModuleNotFoundError" in error else ""
                self._note_exit(worker, "A worker on Ray was lost.", f"{error}\n{remedy}")
                continue
            fields = pickle.loads(reply)
            if (task := worker.tasks.get(fields[0])) is not None:
                task.grant = grant
                actor.free_slots.append(actor.slot_of.pop(fields[0]))
            self._take_reply(worker, fields, done)
            self._note_load(worker)
        if self._backlog:
            self.submit()
        return done

    def check(self) -> list[Task]:
        """Find the workers that cannot start, because their node has gone and no other has room."""
        if monotonic() > self._next_look:
            for worker in [worker for worker in self._by_actor.values() if worker.is_starting]:
                if worker.process.reservation.is_refused(PATIENCE_SECONDS):
                    self._go_on_without(worker)
            self._next_look = monotonic() + _LOOK_SECONDS
        return []

    def cores(self) -> float:
        return self._cores

    def room_for_workers(self) -> int:
        return self._resources.free() if self._can_grow else 0

    def resize(self, count: int) -> None:
        if count > self.count:
            self._reserve(count - self.count, patience=0)
            count = self.count + len(self._unused)
        if count != self.count:
            super().resize(count)

    def stop(self, grace: float = 0) -> None:
        if self._generation == forks.generation:
            self._receiver.stop()
            self._job = None
            self._with_memory.clear()

    def _reserve(self, count: int, patience: float = PATIENCE_SECONDS) -> None:
        self._unused = self._resources.reserve(count, patience)
        self._receiver.reservations.update(self._unused)

    def _reserve_first(self) -> None:
        """Find out how many workers there will be, before the window is sized for them."""
        wanted = self.count
        self._reserve(wanted)
        self.count = len(self._unused)
        self._cores = self._recorder.cores = self.count + self._resources.free()
        if self.count == wanted:
            return
        problem = f"The Ray cluster has room for {self.count} of this loader's {wanted} workers"
        if not self.count:
            raise WorkerError(f"{problem}. {self._resources.shortage()}")
        if self._takes_turns:
            raise WorkerError(
                f"{problem}, and it needs all: each has its own position in the dataset. "
                f"{self._resources.shortage()}"
            )
        if not self._options.extra.auto_workers:
            warn(f"{problem}, so it runs with those. {self._resources.shortage()}", RuntimeWarning)

    def _go_on_without(self, worker: Worker) -> None:
        problem = f"The Ray cluster has lost the node of worker {worker.id}, and has no other room"
        if self._takes_turns or all(w is worker or w.is_leaving for w in self.workers):
            raise WorkerError(f"{problem} for it. {self._resources.shortage()}")
        self.count -= not worker.is_leaving
        worker.is_leaving = True
        self._can_grow = False  # a new worker could get the id of a running one
        self.restart(Suspect(worker, problem))  # which only gives its tasks to the others
        warn(f"{problem}, so the loader goes on with {self.count} workers.", RuntimeWarning)

    def _launch(self, workers: list[Worker], job: WorkerJob) -> None:
        if self._job is None:
            self._job = ray.put(dump_job(job, self._options.persistent_workers))
        options: dict[str, Any] = {**self._resources.actor_options, "max_concurrency": _MOST_CALLS}
        for worker in workers:
            is_new = worker.process is None
            place = self._unused.pop() if is_new else worker.process.reservation
            handle = _WORKER.options(**options, scheduling_strategy=place.strategy).remote()
            actor = worker.process = Actor(handle, place)
            self._receiver.actors.add(actor)
            self._by_actor[actor] = worker
            self._note_load(worker)
            if is_new:
                self.workers.append(worker)
            wait_for = []
            if job.fetch.cache is not None and place.node_id is not None:
                where = (place.node_id, options.get("runtime_env"))
                wait_for = [ray_cluster.keep_cache(self._keepers, job.fetch.cache, *where)]
            start = cloudpickle.dumps(worker.start)
            started = handle.start.remote(self._job, job.num_workers, start, wait_for)
            self._receiver.expect(actor, started)

    def _send_epoch(self, worker: Worker, epoch: WorkerEpoch) -> None:
        self._receiver.send(worker.process, pickle.dumps(epoch, 5))

    def _send_task(self, worker: Worker, serial: int, task: Task) -> None:
        actor: Actor = worker.process
        indices = pack_indices(task.batch.indices)
        grant = self._new_grant()
        actor.destinations[serial] = Destination(grant, self._delivery.pool.reusable[grant.slot.id])
        is_new = not actor.free_slots
        slot = len(actor.slot_of) if is_new else actor.free_slots.pop()
        actor.slot_of[serial] = slot
        request = (serial, indices, task.batch.seeds, slot, 0, is_new, None)
        self._receiver.send(actor, pickle.dumps(request, 5))
        self._note_load(worker)

    def _note_load(self, worker: Worker) -> None:
        self._by_load[len(worker.tasks)][worker] = None

    def _free_worker(self) -> Worker | None:
        """Return one with the fewest tasks, without going through hundreds of workers.

        Outdated entries are dropped here. A worker is listed again with each of its replies.
        """
        for load in range(self.queue_depth):
            listed = self._by_load[load]
            while listed:
                worker = listed.popitem(last=False)[0]
                is_unfit = worker.is_leaving or worker.is_optional or worker.heard_at
                if len(worker.tasks) == load and not is_unfit:
                    return worker
        return None

    def _dismiss(self, worker: Worker) -> None:
        self._receiver.deliver(Arrival(worker.process, None))

    def _kill(self, worker: Worker) -> None:
        self._by_actor.pop(worker.process, None)
        worker.process.end()
        self._receiver.actors.discard(worker.process)

    def _remove(self, worker: Worker) -> None:
        self._kill(worker)
        worker.process.reservation.release()
        self._receiver.reservations.discard(worker.process.reservation)
        super()._remove(worker)

    def _name(self, worker: Worker) -> str:
        actor = worker.process
        return f"pid {actor.pid} on the Ray node {actor.node}" if actor.pid else "on Ray"

    def _stack(self, worker: Worker) -> str:
        return str(worker.process.stack())
