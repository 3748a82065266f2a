"""A failed job's variables are freed at its end, without the garbage collector."""


def test_a_failed_attempt_keeps_nothing_alive(app):
    app.write("""
        import weakref
        import jobs, ledger

        class Large: ...

        def fail_holding(name):
            large = Large()
            weakref.finalize(large, ledger.record, "freed", name=name)
            raise ValueError

        @jobs.actor(max_retries=1, min_backoff="1ms")
        def in_a_thread():
            fail_holding("thread")

        @jobs.actor(max_retries=1, min_backoff="1ms")
        async def in_a_task():
            fail_holding("task")
    """)
    app.write("import gc\ngc.disable()", "uncollected")
    app.worker(modules=["uncollected", "tasks"])
    tasks = app.load()
    tasks.in_a_thread.send()
    tasks.in_a_task.send()
    assert sorted(each["name"] for each in app.wait_for("freed", 4)) == ["task", "task", "thread", "thread"]
