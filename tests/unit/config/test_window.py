from datetime import UTC, datetime

import pytest

from cnpg_nstance.config.window import BadWindow, parse_window


def span(text, now):
    found = parse_window(text).span(datetime.fromisoformat(f"{now}Z").timestamp())
    return " ".join(f"{datetime.fromtimestamp(each, UTC):%m-%dT%H:%M}" for each in found)


@pytest.mark.parametrize(
    ("text", "now", "in_utc"),
    [
        # 2027-01-15 is a Friday.
        ("Sun 02:00-06:00", "2027-01-15T08:00", "01-17T02:00 01-17T06:00"),
        ("Sun 02:00-06:00", "2027-01-17T02:00", "01-17T02:00 01-17T06:00"),
        ("Sun 02:00-06:00", "2027-01-17T06:00", "01-24T02:00 01-24T06:00"),
        ("Thu 22:00-09:00", "2027-01-15T08:00", "01-14T22:00 01-15T09:00"),
        ("Sat-Mon 01:00-02:00", "2027-01-18T00:00", "01-18T01:00 01-18T02:00"),
        ("Sat-Mon 01:00-02:00", "2027-01-18T03:00", "01-23T01:00 01-23T02:00"),
        ("daily 00:00-24:00", "2027-01-15T08:00", "01-15T00:00 01-16T00:00"),
        ("Sat 09:00-10:00 Pacific/Auckland", "2027-01-15T08:00", "01-15T20:00 01-15T21:00"),
        # Berlin's clocks skip 02:00-03:00 on 28 March, and repeat it on 31 October.
        ("Sun 01:00-06:00 Europe/Berlin", "2027-03-27T00:00", "03-28T00:00 03-28T04:00"),
        ("Sun 02:00-03:00 Europe/Berlin", "2027-03-27T00:00", "03-28T01:00 03-28T02:00"),
        ("Sun 02:30-03:15 Europe/Berlin", "2027-03-27T00:00", "03-28T01:30 03-28T02:15"),
        ("Sun 02:00-06:00 Europe/Berlin", "2027-03-27T00:00", "03-28T01:00 03-28T04:00"),
        ("Sun 00:00-01:00 America/Havana", "2027-03-13T00:00", "03-14T05:00 03-14T06:00"),
        ("Sat 2:00-4:00", "2027-01-15T08:00", "01-16T02:00 01-16T04:00"),
        ("Sat 23:30-0:15", "2027-01-15T08:00", "01-16T23:30 01-17T00:15"),
        ("Sun 02:00-03:00 Europe/Berlin", "2027-10-30T00:00", "10-31T00:00 10-31T02:00"),
    ],
)
def test_when_it_opens_and_closes(text, now, in_utc):
    assert span(text, now) == in_utc


@pytest.mark.parametrize(
    "text",
    [
        "mon,TUE,Wednesday 02:00-06:00",
        "  Mon , Tue,  Wed\t02:00 - 06:00  UTC\n",
        "Mon - Wed\u00a002:00-06:00",
        "MON,tue-wed 02:00-06:00",
    ],
)
def test_any_case_and_usual_spacing(text):
    window = parse_window(text)
    assert (window.days, window.opens.seconds, window.closes.seconds) == ({0, 1, 2}, 7200, 21600)


@pytest.mark.parametrize(
    "text",
    [
        *("02:00-06:00", "Sun", "Sun 2-6", "Sun 02:00-25:00", "Sun 02:60-03:00", "Sun 02:00-02:00"),
        *(
            "Son 02:00-06:00",
            "Sat Sun 02:00-06:00",
            "Mon-Wed-Fri 02:00-06:00",
            "Sun, 02:00-06:00",
            "0 2 * * 0",
        ),
        *(
            f"Sun 02:00-06:00 {zone}"
            for zone in ("Mars/Olympus", "Europe", "../passwd", "/etc/passwd", "a\0", "a" * 900)
        ),
    ],
)
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(BadWindow, match="Sun 02:00-06:00 Europe/Berlin") as refusal:
        parse_window(text)
    assert str(refusal.value).isprintable()
