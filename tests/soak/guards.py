"""The guards that the store can be built to do without."""

import re

from support import ROOT

SOURCE = ROOT / "crates" / "ebbtide" / "src"
GUARDS = re.findall(r"^    ([A-Z]\w+),$", (SOURCE / "guards.rs").read_text(), re.MULTILINE)
VARIABLE = "SOAK_WITHOUT"

# Tests of `make test-model`, for races that the soak may not hit in the time.
MODELS = {
    "MarkBeforeScan": "holds::a_hold_may_move_to_a_ticket_and_back_behind_the_scan",
    "ConfirmHold": "holds::only_one_of_take_claim_and_vacate_succeeds",
    "HoldDraft": "holds::a_draft_is_never_freed",
}
