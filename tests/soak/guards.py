"""The store's guards, each as a change to the source that lets it be switched off.

In the new text, `OFF` is true in a process that was told to do without that guard.
"""

from typing import NamedTuple


class Guard(NamedTuple):
    name: str
    # Below crates/ebbtide/src.
    file: str
    old: str
    new: str
    # A test of `make test-model`, for a race that the soak may not hit in the time.
    model: str = ""


def _unless(name, file, statement, model=""):
    return Guard(name, file, statement, f"if !OFF {{ {statement} }}", model)


GUARDS = [
    Guard(
        "rule-1-mark",
        "table/claims.rs",
        "let marked = seen.marked_by(member);",
        "if OFF { return (!self.is_held()).then_some(seen); } let marked = seen.marked_by(member);",
        "holds::a_hold_may_move_to_a_ticket_and_back_behind_the_scan",
    ),
    Guard(
        "rule-2-confirm",
        "table/holds.rs",
        "let confirmed = self.update(",
        "let confirmed = OFF || self.update(",
        "holds::only_one_of_take_claim_and_vacate_succeeds",
    ),
    Guard(
        "rule-3-take-first",
        "client/ticket.rs",
        "let held = self.take(ticket.object, Hold::Ref)?;",
        """if OFF { self.cancel(ticket, patience)?; }
        let held = self.take(ticket.object, Hold::Ref)?;""",
    ),
    Guard(
        "rule-4-hold-draft",
        "table/claims.rs",
        "self.publish(member, Hold::View);",
        """if OFF {
            let is_ours = self.commit(marked, state.becoming(generation + 1, Phase::Draft));
            return is_ours.then(|| self.publish(member, Hold::View)).is_some();
        }
        self.publish(member, Hold::View);""",
        "holds::a_draft_is_never_freed",
    ),
    Guard(
        "rule-5-extent",
        "client/object.rs",
        "Object::fetch(self.view(object)?, || patience)",
        """let early = object.0.extent()?;
        let read = Object::fetch(self.view(object)?, || patience)?;
        Ok(if OFF && read.copy.is_none() { Object { extent: early, ..read } } else { read })""",
    ),
    Guard(
        "rule-6-counts",
        "client/session.rs",
        "if !holding.has(hold) {",
        "if OFF || !holding.has(hold) {",
    ),
    _unless(
        "rule-7-generations",
        "keeper/core/ledger.rs",
        "group.generation = group.generation.max(last.generation());",
    ),
    Guard(
        "fork-shares-holds",
        "client/fork.rs",
        "table.slot(slot).inspect(",
        "table.slot(slot).filter(|_| !OFF).inspect(",
    ),
    _unless("fork-owned-views", "client/fork.rs", "local.make_owned_private(&session);"),
    _unless("fork-drafts", "client/fork.rs", "local.make_all_private(&self.session);"),
    _unless("fork-connections", "client/fork.rs", "local.links.clear();"),
    Guard(
        "tickets-hold",
        "table/holds.rs",
        "|| self.has_ticket()",
        "|| !OFF && self.has_ticket()",
    ),
    _unless(
        "tickets-end",
        "keeper/core/reclaim.rs",
        "slot.void_ticket_unless_open(|scope| self.scope_in(scope));",
    ),
    Guard(
        "nested-refs-hold",
        "client/draft.rs",
        "for chunk in children.chunks(MAX_NESTED_PER_REQUEST) {",
        "for chunk in children.chunks(MAX_NESTED_PER_REQUEST).filter(|_| !OFF) {",
    ),
    _unless("reaping", "keeper/core/mod.rs", "self.bury_dead();"),
    Guard(
        "spill-flag",
        "client/restore.rs",
        "self.welcome.spills &&",
        "!OFF && self.welcome.spills &&",
    ),
    Guard(
        "spill-spares-views",
        "table/holds.rs",
        "let views = every_member << Hold::View as u32;",
        "let views = if OFF { 0 } else { every_member << Hold::View as u32 };",
    ),
    Guard(
        "spill-checksum",
        "keeper/core/restoring.rs",
        "expected == Some(checksum)",
        "OFF || expected == Some(checksum)",
    ),
    Guard(
        "admission",
        "client/allocate.rs",
        "free_bytes: gauged.headroom.free_bytes,",
        "free_bytes: if OFF { 1 << 40 } else { gauged.headroom.free_bytes },",
    ),
    _unless(
        "returning",
        "keeper/core/returning.rs",
        "self.space.expire(self.now, &mut self.to_punch);",
    ),
]

# A race of a few instructions is all but never lost. So that it is, these put pauses into them.
PAUSES = [
    Guard("", "table/word.rs", old, f"crate::pause(); {old}")
    for old in ["step(self).compare_exchange(", "step(self).fetch_or("]
] + [
    Guard("", "table/tickets.rs", old, f"crate::pause(); {old}")
    for old in ["self.ticket_word().get() != 0"]
]

VARIABLE = "SOAK_WITHOUT"

# For the end of lib.rs.
SUPPORT = f"""
fn is_off(guard: &str) -> bool {{
    static OFF: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    OFF.get_or_init(|| std::env::var("{VARIABLE}").unwrap_or_default()) == guard
}}

fn pause() {{
    static DICE: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    let luck = DICE.fetch_add(0x9E37_79B9_7F4A_7C15, std::sync::atomic::Ordering::Relaxed);
    if !cfg!(loom) && luck >> 57 == 0 {{
        std::thread::sleep(std::time::Duration::from_micros(luck % 1000));
    }}
}}
"""


def switchable(root):
    """The new text of each file that changes, by its path from the repository's `root`."""
    changed = {}
    for guard in [*GUARDS, *PAUSES]:
        path = f"crates/ebbtide/src/{guard.file}"
        text = changed.get(path) or (root / path).read_text()
        if (count := text.count(guard.old)) != 1:
            raise LookupError(f"{path} has `{guard.old}` {count} times. Update {__file__}.")
        new = guard.new.replace("OFF", f'crate::is_off("{guard.name}")')
        changed[path] = text.replace(guard.old, new)
    library = "crates/ebbtide/src/lib.rs"
    return changed | {library: (root / library).read_text() + SUPPORT}
