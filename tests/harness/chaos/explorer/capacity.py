"""What the world would let a plugin do, given the steps whose effects a Cluster is under."""

# Under one of these a new VM may never be created, join, or start PostgreSQL.
_NO_VMS = {"never_join", "bad_image", "shard_down", "amnesia", "limit"}
_NO_PODS = {"refuse_pods", "oversize"}


def can_run_a_new_instance(db, troubles):
    """In some zone, and on some type. A single zone or the large type may be sold out."""
    sold_out = [step.value for step in troubles if step.do == "sold_out"]
    runs_on_large = "large" in [vm.instance_type for vm in db.launched] and not db.shape.fallback_types
    return not (
        any(step.do in _NO_VMS | _NO_PODS for step in troubles)
        or sold_out.count("zone") > 1
        or not set(sold_out) <= {"zone", "large"}
        or ("large" in sold_out and runs_on_large)
    )


def seconds_for(db, troubles):
    """A boot, a clone and a start, each at its slowest."""

    def slowest(action, usual=0):
        return max([usual, *(step.value for step in troubles if step.do == action)])

    stage = db.stage
    clone = stage.timings.clone + slowest("slow_clone")
    return slowest("slow_boot", stage.fleet.boot_seconds) + clone + slowest("slow_start")
