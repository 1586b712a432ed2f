"""What the alerts read of a Cluster's own fault."""

from tests.harness.virtual.story import Database, story


@story()
async def test_too_many_instances_shows_on_a_record_which_is_what_the_alert_reads(stage):
    db = await Database(stage).start(1)
    db.change(instances=1000)
    await db.shows("TooManyInstances")
    assert [row.reason for row in await db.rows() if row.machine] == ["TooManyInstances"]
