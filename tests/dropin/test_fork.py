"""A child that is forked while other threads are inside a drop-in session."""

from tests.programs import run_program


def test_a_child_answers_whatever_locks_its_parents_threads_held():
    program = """
        import queue, signal, threading, onnxruntime as ort
        options, feed = ort.SessionOptions(), filled(1)
        options.intra_op_num_threads = 1
        served, opening = [
            hr.InferenceSession(add_one(), options, headrace={"device": "cpu", "graphs": True}) for _ in range(2)
        ]
        served.warmup(feed)
        answers = queue.SimpleQueue()
        served.run_async(None, feed, lambda *_: answers.put(None), None)
        answers.get()
        router = served._accelerator.session.router
        locks = [served._accelerator._lock, opening._accelerator._lock, router.stopwatch._lock]
        locks += [lane.lock for lane in router.scheduler.lanes]
        held, may_release = threading.Event(), threading.Event()

        def hold():
            [lock.acquire() for lock in locks]
            held.set()
            may_release.wait()
            [lock.release() for lock in locks]

        threading.Thread(target=hold).start()
        held.wait()
        if not os.fork():
            signal.alarm(10)
            os.close(2)  # it is warned
            for session in (served, opening):
                session.stats(), session.explain()
                print(session.run(None, feed)[0].max(), "forked" in session.explain(), flush=True)
            os._exit(0)
        print(os.wait()[1])
        may_release.set()
        print(served.run(None, feed)[0].max(), served.stats()["replays"])
    """
    assert run_program(program, "cpu") == "2.0 True\n2.0 True\n0\n2.0 2\n"


def test_a_session_that_was_only_loaded_and_warmed_is_opened_again_in_each_child():
    program = """
        import onnxruntime as ort
        hr.install("cpu", graphs=True)
        session = ort.InferenceSession(add_one())
        session.warmup(filled(1))
        if not os.fork():
            session.warmup(filled(1))
            print(session.run(None, filled(2))[0].max(), session.stats()["replays"], flush=True)
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_program(program, "cpu") == "3.0 1\n0\n"
