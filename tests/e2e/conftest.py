from contextlib import ExitStack

import pytest

from tests.e2e.host.outer import REPORTS, is_inside

# `make test` runs only what needs no root.
collect_ignore = [] if is_inside() else ["real"]


@pytest.fixture
def new_stack(request):
    """Starts the test's own stack, with the arguments of `real_stack`."""
    from tests.e2e.stack.stack import real_stack

    with ExitStack() as running:
        yield lambda *args, **options: running.enter_context(real_stack(request.node.name, *args, **options))


@pytest.fixture
def happen(new_stack):
    """Plays one of `EVENTS` on a new database, and returns that and the outcome."""
    from tests.e2e.events import EVENTS, play

    def happen(name):
        event = EVENTS[name]
        db = event.create(new_stack(event.plugin))
        return db, play(db, event.act, event.clients)

    return happen


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    timeline = REPORTS / item.name / "timeline.txt"
    if report.failed and "new_stack" in item.fixturenames and timeline.exists():
        lines = sorted(timeline.read_text().splitlines(), key=lambda line: float(line.split()[1]))
        report.sections.append((f"timeline, with the logs in {timeline.parent}", "\n".join(lines)))
    return report
