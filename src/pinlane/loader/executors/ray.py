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
from pinlane.loader.resume.epoch import Epochs, WorkerEpoch
from pinlane.loader.resume.position import Progress
from pinlane.loader.stats import Recorder
from pinlane.loader.worker.maker import WorkerJob
from pinlane.loader.worker.messages import STARTED, pack_indices
from pinlane.loader.worker.remote import MISSING_MODULE, RemoteWorker
from pinlane.loader.worker.shared_memory import SMALL_BYTES, SharedArrays, Writes
from pinlane.loader.worker.shipping import dump_job
from pinlane.system import forks
from pinlane.system.warn import warn

_WORKER: Any = ray.remote(RemoteWorker)
_MOST_CALLS = 2**16  # at once; every request must reach the loop
_LOOK_SECONDS = 1.0  # how often workers that have not started are asked after
_START_SECONDS = 300.0  # after these, `timeout` applies to a worker that is still starting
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
        self._shared = SharedArrays()
        self._changes = 0  # how often the trainer was found to have written to those
        self._changed: dict[int, tuple[int, Any]] = {}  # each array's latest change, and contents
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

    def begin(self, epochs: Epochs, progress: Progress) -> None:
        self._note_writes(thorough=True)
        super().begin(epochs, progress)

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
                self._bury(worker, error)
                continue
            fields = pickle.loads(reply)
            if fields[0] == STARTED and (actor.replaces_on or not actor.reservation.node_id):
                actor.reservation.is_refused(PATIENCE_SECONDS)  # which notes its new node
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

    def is_replaying(self, task: Task | None, seconds: float) -> bool:
        """`timeout` also leaves out the time that a worker's process takes to start on its node."""
        holders = [worker for worker in self.workers if task in worker.tasks.values()]
        ready = max(
            min(worker.process.started_at, worker.launched_at + _START_SECONDS)
            for worker in holders or self.workers
        )
        is_new = monotonic() < ready + seconds
        return (is_new and bool(self._options.timeout)) or super().is_replaying(task, seconds)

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
            self._changed.clear()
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

    def _bury(self, worker: Worker, error: str) -> None:
        actor: Actor = worker.process
        del self._by_actor[actor]
        if actor.replaces_on and not actor.pid and ray_cluster.is_dead(actor.replaces_on):
            # Ray sent the replacement to the lost node, which it took for alive. That is one loss.
            actor.reservation.node_id = None
            self.restart(Suspect(worker, error))
            return
        if "ModuleNotFoundError" in error:
            error += f"\n{MISSING_MODULE}"
        elif not self._options.extra.max_worker_restarts:
            error += "\nPass max_worker_restarts to have lost workers replaced."
        self._note_exit(worker, "A worker on Ray was lost.", error)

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
            pickled, self._shared = dump_job(job)
            self._job = ray.put(pickled)
        options: dict[str, Any] = {**self._resources.actor_options, "max_concurrency": _MOST_CALLS}
        for worker in workers:
            is_new = worker.process is None
            place = self._unused.pop() if is_new else worker.process.reservation
            handle = _WORKER.options(**options, scheduling_strategy=place.strategy).remote()
            actor = worker.process = Actor(handle, place)
            actor.replaces_on = None if is_new else place.node_id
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
            writes = self._writes_for(actor)
            started = handle.start.remote(self._job, writes, job.num_workers, start, wait_for)
            self._receiver.expect(actor, started)

    def _send_epoch(self, worker: Worker, epoch: WorkerEpoch) -> None:
        self._receiver.send(
            worker.process, pickle.dumps(epoch, 5), self._writes_for(worker.process)
        )

    def _send_task(self, worker: Worker, serial: int, task: Task) -> None:
        actor: Actor = worker.process
        indices = pack_indices(task.batch.indices)
        grant = self._new_grant()
        actor.destinations[serial] = Destination(grant, self._delivery.pool.reusable[grant.slot.id])
        is_new = not actor.free_slots
        slot = len(actor.slot_of) if is_new else actor.free_slots.pop()
        actor.slot_of[serial] = slot
        request = (serial, indices, task.batch.seeds, slot, 0, is_new, None)
        self._receiver.send(actor, pickle.dumps(request, 5), self._writes_for(actor))
        self._note_load(worker)

    def _note_writes(self, thorough: bool = False) -> None:
        for number, contents in self._shared.changes(thorough).items():
            self._changes += 1
            kept = contents.copy() if contents.nbytes <= SMALL_BYTES else ray.put(contents)
            self._changed[number] = (self._changes, kept)

    def _writes_for(self, actor: Actor) -> Writes | None:
        """Return what the trainer has written to shared arrays since the actor's last request."""
        if not self._shared.values:
            return None
        self._note_writes()
        seen = actor.writes_seen
        actor.writes_seen = self._changes
        return {number: data for number, (at, data) in self._changed.items() if at > seen}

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
