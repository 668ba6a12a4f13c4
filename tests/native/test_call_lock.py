"""The lock on the call path, which is the compiled core's own or else `threading.RLock`."""

import sys
import threading
import time

import pytest

from hal._native import Lock
from hal.plugin import new_lock
from support.interrupts import on_another_thread
from support.processes import run_python

pytestmark = pytest.mark.quick


def test_it_lets_one_thread_in_at_a_time_and_strands_none():
    lock, counts = Lock(), [0]

    def count():
        for _ in range(300):
            with lock:
                before = counts[0]
                time.sleep(0)
                counts[0] = before + 1

    threads = [threading.Thread(target=count, daemon=True) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert counts == [2400]


def test_its_owner_may_take_it_again_and_alone_may_release_it():
    def try_it():
        with pytest.raises(RuntimeError, match="un-acquired"):
            lock.release()
        return lock._is_owned(), lock.acquire(blocking=False)

    lock = Lock()
    with lock:
        with lock:
            assert lock._is_owned()
        assert on_another_thread(try_it) == (False, False)
    assert not lock._is_owned()
    assert on_another_thread(try_it) == (False, True)


def test_ctrl_c_ends_a_wait_for_it_and_leaves_it_sound(assert_ctrl_c_ends):
    lock, is_held, may_go = Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            is_held.set()
            may_go.wait()

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()
    try:
        assert_ctrl_c_ends(lock.acquire)
    finally:
        may_go.set()
    assert on_another_thread(lock.acquire)
    holder.join()


def test_a_thread_that_pauses_only_while_it_holds_it_cannot_keep_others_out():
    lock, has_entered = Lock(), threading.Event()

    def hog():
        while not has_entered.is_set():
            with lock:
                time.sleep(0.001)
            sum(range(100_000))  # which keeps the interpreter to itself

    def enter():
        with lock:
            has_entered.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        (holder := threading.Thread(target=hog)).start()
        on_another_thread(enter)
        assert has_entered.is_set()
    finally:
        has_entered.set()
        sys.setswitchinterval(interval)
        holder.join()


@pytest.mark.parametrize("kind", [Lock, new_lock], ids=["core", "backends"])
def test_no_signal_leaves_it_held(kind):
    printed = run_python(f"""
        from {kind.__module__} import {kind.__name__} as Lock

        def interrupt(*_):
            if armed:
                armed.pop()
                raise KeyboardInterrupt

        def take_for_ever():
            armed.append(True)
            while True:
                with lock:
                    pass

        armed, lock = [], Lock()
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        for _ in range(200):
            try:
                take_for_ever()
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(lock._is_owned())
    """)
    assert printed == "False\n"
