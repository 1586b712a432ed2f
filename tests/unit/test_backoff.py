from cnpg_nstance.backoff import Backoff


def test_it_doubles_up_to_its_cap_and_stays_there():
    delays = map(Backoff(0.5, 3).delay, (0, 1, 2, 3, 10**6))
    assert list(delays) == [0.5, 1, 2, 3, 3]
