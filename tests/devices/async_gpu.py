"""The driver's stand-in with streams that are asynchronous.

Work takes effect as late as it may: only while the host waits, and on other streams only if the awaited one is stuck.
Vector clocks also follow the events, and two uses of one allocation that nothing orders are an error at once.
"""

import functools
import time
from collections import Counter, deque

from cuda.bindings import driver

from tests.devices.fake_gpu import DEFAULT_STREAMS, SUCCESS, FakeGpu, require


class RaceError(AssertionError):
    pass


class AsyncGpu(FakeGpu):
    def __init__(self, count, architecture):
        super().__init__(count, architecture)
        self.host_clock = Counter()  # for each stream, how much of its work the host knows to be complete
        self.last_use, self.copies = {}, 0

    def cuStreamCreate(self, flags):
        status, handle = super().cuStreamCreate(flags)
        vars(self.streams[int(handle)]).update(handle=int(handle), queue=deque(), clock=Counter(), completed=0)
        return status, handle

    def cuCtxGetStreamPriorityRange(self):
        return *SUCCESS, 0, -5

    def cuStreamCreateWithPriority(self, flags, priority):
        return self.cuStreamCreate(flags)

    def push(self, handle, poll, pointers=()):
        """Queue work. `poll` takes it as far as it can go, and says whether it is complete."""
        stream = self._stream(handle)
        assert stream.capture is None, "not modelled"
        stream.clock |= self.host_clock
        stream.clock[stream.handle] += 1
        stream.queue.append(poll)
        for block in set(map(self._start_of, pointers)) - {None}:
            other, moment = self.last_use.get(block, (None, 0))
            if stream.clock[other] < moment:
                raise RaceError(f"stream {stream.handle} uses memory that stream {other} may still be using")
            self.last_use[block] = stream.handle, stream.clock[stream.handle]
        return SUCCESS

    def _enqueue(self, handle, work, *args):
        if self._stream(handle).capture is not None:
            return super()._enqueue(handle, work, *args)
        if isinstance(work, functools.partial):  # a node of a graph
            work, args = work.func, work.args
        if work == self._run:
            pointers = [int.from_bytes(value[:8], "little") for value in args[0].parameters]
        else:
            pointers, self.copies = [each for each in args if isinstance(each, int)], self.copies + 1
        return self.push(handle, lambda: [work(*args)], pointers)

    def progress(self, first=None):
        """Complete one piece of work, on the stream `first` if that can go on. False if none can."""
        for stream in sorted(self.streams.values(), key=lambda each: each is not first):
            if stream.queue:
                poll = stream.queue.popleft()  # an error in it is raised once
                stream.completed += 1
                if poll():
                    return True
                stream.queue.appendleft(poll)
                stream.completed -= 1
        return False

    def _has_reached(self, clock):
        return all(self.streams[handle].completed >= count for handle, count in clock.items() if handle in self.streams)

    def _wait(self, clock, first=None):
        while not self._has_reached(clock):
            if not self.progress(first):
                time.sleep(0.0005)
        self.host_clock |= clock
        return SUCCESS

    def cuStreamSynchronize(self, handle):
        super().cuStreamSynchronize(handle)
        if int(handle) in DEFAULT_STREAMS:
            return self._wait(self._clock_of(each for each in self.streams.values() if each.is_blocking))
        return self._wait(self._stream(handle).clock, self._stream(handle))

    def cuCtxSynchronize(self):
        super().cuCtxSynchronize()
        self.waits.append("context")
        return self._wait(self._clock_of(self.streams.values()))

    def _clock_of(self, streams):
        return Counter({stream.handle: stream.clock[stream.handle] for stream in streams})

    def cuEventRecord(self, handle, stream):
        self._module(self.events, handle).clock = self._stream(stream).clock.copy()
        return super().cuEventRecord(handle, stream)

    def _recorded(self, handle):
        return getattr(self._module(self.events, handle), "clock", Counter())

    def cuStreamWaitEvent(self, stream, event, flags):
        require(flags == 0, "INVALID_VALUE")
        self._stream(stream).clock |= (clock := self._recorded(event))
        return self.push(stream, lambda: self._has_reached(clock))

    def cuEventQuery(self, handle):
        if not self._has_reached(self._recorded(handle)):
            return (driver.CUresult.CUDA_ERROR_NOT_READY,)
        return self._wait(self._recorded(handle))

    def cuEventSynchronize(self, handle):
        self.waits.append("event")
        self._wait(self._recorded(handle))
        return super().cuEventSynchronize(handle)
