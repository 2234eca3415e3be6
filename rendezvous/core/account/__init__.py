"""Pure: the account of a run's time, in which every second is in exactly one class.

    waiting | starting | redone | training | unnoticed | stopping | waiting | starting | ...
            ^ a round is ordered           ^ its last progress    ^ all its workers are gone
                                                       ^ its stop is ordered

`down` takes the place of any of these while the run has no agent. `spans` cuts a period of time
into the classes, and `ledger` keeps the totals as the job goes on. No decision depends on the
account, so it may use the wall clock.
"""
