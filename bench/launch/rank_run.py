"""A live run of bench's own loop: how its ranks start and end, on one host or several."""

import shutil
from pathlib import Path

from bench.collect.nvml import Nvml
from bench.collect.sampler import Sampler
from bench.launch import fork_server
from bench.launch.local_ranks import LocalRanks
from bench.launch.paced_run import STARTUP_SECONDS, PacedRun
from bench.launch.rank_group import OtherHosts, Tick
from bench.launch.spec import LaunchSpec
from bench.store.replay import pids_by_gpu
from bench.wire.events import EventFile
from bench.wire.messages import Proceed

_RESERVE_BYTES = 2**15
"""Room that is set aside for the last event, in case the disk fills up."""


class RankRun(PacedRun):
    def __init__(
        self,
        spec: LaunchSpec,
        folder: Path,
        nvml: Nvml | None = None,
        lockstep: bool = False,
        hosts: OtherHosts | None = None,
    ) -> None:
        local, hang_seconds = LocalRanks(folder), float(spec.config.job["hang_seconds"])
        remote = hosts.ranks(spec, folder, local.scratch) if hosts else []
        super().__init__(spec.title, folder, local, remote, nvml, lockstep, hang_seconds)
        self.spec, self.scratch, self.steps_done = spec, local.scratch, spec.config.steps_done
        self.last_step, self.untimed_steps = spec.last_step, spec.untimed_steps
        self._hosts, self._in_loop = hosts, True
        self.follow(spec.config.workers, self.steps_done)

    def start(self, tick: Tick) -> None:
        spec, meeting_dir = self.spec, None
        if spec.config.forkable:  # its clock counts the imports that it is spared, for --budget
            self._seconds = fork_server.warm_up(spec)
        else:
            fork_server.release()
        with self.turn(tick):
            self.enter("startup")
            (self.folder / ".reserve").write_bytes(bytes(_RESERVE_BYTES))
            if self._hosts and self._remote:
                spec = self._hosts.with_rendezvous(spec)
                (meeting_dir := self.folder / "meeting").mkdir()
                self.on_end.callback(shutil.rmtree, meeting_dir, ignore_errors=True)
            for host in self._remote:
                host.start(spec)
            self._local.start(spec, meeting_dir=meeting_dir)
            samples = EventFile(self.folder / "events/host-0.jsonl")
            self.sampler = Sampler(samples, self._local.pids, self._nvml, self._lockstep)
            self._ranks.wait(tick, max(self._hang_seconds, STARTUP_SECONDS))
            self.sampler.watch_gpus(pids_by_gpu(self.folder, spec.config.ranks_of(0)))
            self.enter("training")

    def finish(self, tick: Tick) -> None:
        if self.status != "running":
            return
        with self.turn(tick):
            self.enter("shutdown")
            self.leave_loop(tick)
            self.ask(Proceed(), tick)
            self._sample()
            self._ranks.leave(self._hang_seconds)
            self.end("completed")

    def leave_loop(self, tick: Tick) -> None:
        """Makes the runner's `train` return. The ranks still serve requests after that."""
        if self._in_loop:
            self._in_loop = False
            self.ask(Proceed(), tick)
