//! Advice on ebbtide's own stores, which can say what keeps each object.

use ebbtide::Stats;
use ebbtide::internal::ListedObject;
use ebbtide_census::Segment;

use super::kill;
use super::step::{Step, holders, job_of};
use crate::survey::stores::{SeenStore, Silence, Survey};
use crate::wording::{quoted, shown};

/// The ways to free the store of `segment`, or parts of it. The census gave it `census_bytes`.
pub(super) fn steps(
    survey: &Survey,
    segment: &Segment,
    keeper_pid: u32,
    census_bytes: u64,
) -> Vec<Step> {
    let tenants = survey.tenants_of(segment);
    let served = tenants.iter().filter(|store| store.socket.is_absolute());
    let mut steps: Vec<_> = served
        .filter_map(|store| Some(Tenant { survey, store, stats: store.stats.as_ref().ok()? }))
        .flat_map(|tenant| tenant.steps())
        .collect();
    // A server that tenants share is nobody's to end for one tenant's sake.
    if let [store] = tenants[..]
        && !matches!(store.stats, Err(Silence::Gone))
    {
        let bytes = store.stats.as_ref().map_or(census_bytes, |stats| stats.backed_bytes);
        if steps.iter().map(|step| step.bytes).fold(0, u64::saturating_add) < bytes / 2 {
            steps.extend(end(survey, segment, store, keeper_pid, bytes));
        }
    }
    steps
}

fn end(
    survey: &Survey,
    segment: &Segment,
    store: &SeenStore,
    keeper_pid: u32,
    bytes: u64,
) -> Option<Step> {
    let mut pids = holders(&segment.pids);
    pids.retain(|pid| *pid != keeper_pid);
    let job = job_of(survey, &pids);
    // A private store lasts as long as its job's first process, which need not be a member.
    let empties_unasked = !store.socket.is_absolute()
        && store.stats.as_ref().is_ok_and(|stats| stats.names == 0)
        && store.inventory.as_ref().is_some_and(|inventory| !inventory.retains_long);
    if empties_unasked {
        return Step::new(bytes, &kill::commands(&pids)?, format!("ends {job}"));
    }
    let and_job = if pids.is_empty() { String::new() } else { format!(", and {job}") };
    let effect =
        format!("ends the store at {} with all its objects{and_job}", shown(&store.socket));
    pids.extend(kill::living([keeper_pid]));
    Step::new(bytes, &kill::commands(&pids)?, effect)
}

struct Tenant<'a> {
    survey: &'a Survey,
    store: &'a SeenStore,
    stats: &'a Stats,
}

impl Tenant<'_> {
    fn steps(&self) -> Vec<Step> {
        let trim = Step::new(
            self.stats.warm_bytes,
            &[self.ebbtide("trim")],
            self.effect("returns warm memory, and loses nothing"),
        );
        let alone = self.store.members().iter().map(|member| (vec![member.pid], None));
        let together = self.shared_objects().map(|object| {
            let mut pids = object.holder_pids.clone();
            pids.sort_unstable();
            pids.dedup();
            (pids, Some(object).filter(|object| object.has_name))
        });
        let mut ways: Vec<_> = alone.chain(together).collect();
        let key = |(pids, named): &(Vec<u32>, Option<&ListedObject>)| {
            (pids.clone(), named.map(|o| o.id.0))
        };
        ways.sort_by_cached_key(key);
        ways.dedup_by_key(|way| key(way));
        trim.into_iter()
            .chain(ways.iter().filter_map(|(pids, named)| self.release(pids, *named)))
            .collect()
    }

    /// The objects that it takes more than one member's end to free, and that this can free.
    fn shared_objects(&self) -> impl Iterator<Item = &ListedObject> {
        self.store.objects().iter().filter(|object| {
            object.frees_bytes > 0
                && !object.has_more_holders
                && (object.has_name || object.holder_pids.len() > 1)
        })
    }

    /// Ends `pids`, and deletes the name of `named`.
    fn release(&self, pids: &[u32], named: Option<&ListedObject>) -> Option<Step> {
        let members = self.store.members().iter().filter(|member| pids.contains(&member.pid));
        let objects = self.shared_objects().filter(|object| {
            object.holder_pids.iter().all(|pid| pids.contains(pid))
                && (!object.has_name || named.is_some_and(|named| named.id == object.id))
        });
        let parts = members.map(|member| member.sole_bytes).chain(objects.map(|o| o.frees_bytes));
        let bytes = parts.fold(0, u64::saturating_add);
        if bytes == 0 || pids.iter().any(|pid| self.survey.member(self.store, *pid).is_none()) {
            return None;
        }
        let (pids, mut commands, mut effects) = (holders(pids), Vec::new(), Vec::new());
        if let Some(object) = named {
            let name =
                object.name.as_ref().filter(|name| !object.is_name_cut && !name.contains('\0'))?;
            commands.push(format!("{} -- {}", self.ebbtide("rm"), quoted(name)));
            effects.push("deletes that object".into());
        }
        if !pids.is_empty() {
            commands.extend(kill::commands(&pids)?);
            effects.push(format!("ends {}", job_of(self.survey, &pids)));
        }
        if !commands.is_empty() && self.store.inventory.as_ref()?.retains_long {
            // The keeper notices a death within a second.
            commands.extend((!pids.is_empty()).then(|| "sleep 2".into()));
            commands.push(self.ebbtide("trim"));
        }
        Step::new(bytes, &commands, self.effect(&effects.join(", and ")))
    }

    fn ebbtide(&self, verb: &str) -> String {
        format!("ebbtide {verb} --socket {}", quoted(&self.store.socket))
    }

    fn effect(&self, what: &str) -> String {
        match &*self.stats.tenant {
            "default" => what.into(),
            tenant => format!("tenant {}: {what}", shown(tenant)),
        }
    }
}
