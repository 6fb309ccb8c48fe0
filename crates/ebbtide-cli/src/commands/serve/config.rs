//! Reading a node's configuration. Every fault is reported with its line.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use ebbtide::internal::{NodeConfig, Quota, SpillConfig, TenantConfig, excerpt, parse_disk_size};
use ebbtide::{Retain, Size};
use serde::Deserialize;
use toml::{Spanned, Value};

use crate::commands::cautions;
use crate::failure::Failure;
use crate::wording::{acts, echoed};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MIN_LIMIT: Size = Size(1 << 20);
const MAX_TENANTS: usize = 256;
const MAX_NAME_BYTES: usize = 64;
const SHARE_RULE: &str = "A percentage is of the machine's memory, or of the server's cgroup limit, \
    and not of the store's `limit`.";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    limit: Option<Spanned<Value>>,
    retain: Option<Spanned<Value>>,
    spill: Option<SpillTable>,
    #[serde(default)]
    tenants: BTreeMap<Spanned<String>, TenantTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with a tenant's `socket`")]
struct TenantTable {
    socket: Spanned<PathBuf>,
    reserve: Option<Spanned<Value>>,
    limit: Option<Spanned<Value>>,
    uids: Option<Spanned<Vec<Spanned<Value>>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with a `dir`")]
struct SpillTable {
    dir: Spanned<PathBuf>,
    limit: Option<Spanned<Value>>,
}

/// Where in the text, and what.
#[derive(Debug)]
struct Fault(Range<usize>, String);

fn fault<T>(at: &Spanned<T>, what: impl Display) -> Fault {
    Fault(at.span(), what.to_string())
}

/// Also returns what its author should know of it.
pub(super) fn read(path: &Path) -> Result<(NodeConfig, Vec<String>), Failure> {
    let unreadable =
        |why: &dyn Display| Failure::BadInput(format!("cannot read {}: {why}", echoed(path)));
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| match error.kind() {
            ErrorKind::InvalidData => unreadable(&"it is not UTF-8 text. Save it as UTF-8."),
            _ => unreadable(&error),
        })?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(unreadable(&format_args!("it is larger than {}", Size(MAX_FILE_BYTES))));
    }
    let absolute = std::path::absolute(path).map_err(|error| unreadable(&error))?;
    parse(&text, absolute.parent().unwrap_or(&absolute)).map_err(|Fault(span, what)| {
        let number = 1 + text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
        let line = excerpt(text.lines().nth(number - 1).unwrap_or("").trim());
        let [what, line] = [what, line].map(|text| text.replace(acts, " "));
        let quoted = format!("\n    {line}");
        Failure::BadInput(format!("{}, line {number}: {what}{}", echoed(path), quoted.trim_end()))
    })
}

fn parse(text: &str, directory: &Path) -> Result<(NodeConfig, Vec<String>), Fault> {
    let document: Document = toml::from_str(text).map_err(|error| {
        let what = excerpt(error.message()).replace("unknown field", "unknown key");
        let span = error.span().unwrap_or(0..0);
        let hint =
            hint_for(text.get(span.start..).and_then(|rest| rest.lines().next()).unwrap_or(""));
        let what = what.replace("missing field", "missing key");
        Fault(span, what + hint)
    })?;
    let Some(limit) = &document.limit else {
        return Err(Fault(0..0, "missing key `limit`, which must come before any table".into()));
    };
    let retain: Option<Retain> = document.retain.as_ref().map(quantity).transpose()?;
    let mut plan = NodeConfig {
        limit_bytes: limit_of(limit)?.0,
        retain: retain.unwrap_or_default(),
        spill: document.spill.map(|table| spill(&table, directory)).transpose()?,
        tenants: vec![],
    };
    let mut tables: Vec<_> = document.tenants.iter().collect();
    tables.sort_by_key(|(name, _)| name.span().start);
    for (name, table) in &tables {
        plan.tenants.push(tenant(&plan, name, table, directory)?);
    }
    let is_starved =
        |tenant: &TenantConfig| tenant.quota.reserve_bytes + plan.pool_bytes() < MIN_LIMIT.0;
    match plan.tenants.iter().position(is_starved) {
        Some(position) => Err(fault(
            tables[position].0,
            format!("the others' reserves leave this tenant less than {MIN_LIMIT}"),
        )),
        None if tables.is_empty() => Err(Fault(
            0..0,
            "no tenants. Add a table such as [tenants.NAME], with a `socket`.".into(),
        )),
        None => {
            let spill_directory = plan.spill.as_ref().map(|spill| spill.directory.as_path());
            let mut notes = cautions::about(Some(Size(plan.limit_bytes)), spill_directory);
            notes.extend(tables.iter().flat_map(|(name, table)| shares(name.as_ref(), table)));
            Ok((plan, notes))
        }
    }
}

/// For what comes with text that was pasted from a page or a chat.
fn hint_for(rest_of_line: &str) -> &'static str {
    match rest_of_line.chars().find(|c| !c.is_ascii()) {
        Some('\u{a0}' | '\u{202f}') => ". This line has a no-break space: retype its spaces.",
        Some('‘' | '’' | '“' | '”') => ". This line has curly quotes: use straight ones.",
        _ => "",
    }
}

fn spill(table: &SpillTable, directory: &Path) -> Result<SpillConfig, Fault> {
    if let Some(at) = &table.limit
        && let Value::String(text) = at.as_ref()
    {
        parse_disk_size(text).map_err(|error| fault(at, error))?;
    }
    let limit_bytes = table.limit.as_ref().map(limit_of).transpose()?.map(|limit| limit.0);
    Ok(SpillConfig { directory: resolve(&table.dir, directory)?, limit_bytes })
}

/// `plan` has the tenants above this one.
fn tenant(
    plan: &NodeConfig,
    name: &Spanned<String>,
    table: &TenantTable,
    directory: &Path,
) -> Result<TenantConfig, Fault> {
    let is_plain = name.as_ref().chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.as_ref().len()) {
        let rule = format!("1 to {MAX_NAME_BYTES} bytes of letters, digits, `-`, `_` and `.`");
        return Err(fault(name, format!("a tenant's name must be {rule}")));
    }
    if plan.tenants.len() == MAX_TENANTS {
        return Err(fault(name, format!("a store has at most {MAX_TENANTS} tenants")));
    }
    let socket = resolve(&table.socket, directory)?;
    if let Some(other) = plan.tenants.iter().find(|other| other.socket == socket) {
        return Err(fault(
            &table.socket,
            format!("duplicate socket: tenant {} has it", other.name),
        ));
    }
    let users = table.uids.as_ref().map_or(Ok(Vec::new()), users)?;
    Ok(TenantConfig { name: name.as_ref().clone(), socket, quota: quota(plan, table)?, users })
}

fn users(list: &Spanned<Vec<Spanned<Value>>>) -> Result<Vec<u32>, Fault> {
    const RULE: &str =
        "`uids` must list user ids or names. Leave it out for the server's own user.";
    let (mut uids, mut names) = (BTreeSet::new(), BTreeSet::new());
    for user in list.as_ref() {
        let uid = match user.as_ref() {
            Value::Integer(uid) => u32::try_from(*uid).ok(),
            Value::String(name) if !names.insert(name) => continue,
            Value::String(name) => Some(uid_of(name).map_err(|why| fault(user, why))?),
            _ => None,
        };
        uids.insert(uid.filter(|uid| *uid != u32::MAX).ok_or_else(|| fault(user, RULE))?);
    }
    if uids.is_empty() { Err(fault(list, RULE)) } else { Ok(uids.into_iter().collect()) }
}

/// Asks `id`, since the static build cannot load the C library's modules for LDAP and the like.
fn uid_of(name: &str) -> Result<u32, String> {
    name.parse().or_else(|_| {
        let (answer, name) = (Command::new("id").args(["-u", "--", name]).output(), excerpt(name));
        let answer = answer.map_err(|error| format!("cannot run `id` for {name:?}: {error}"))?;
        let uid = String::from_utf8_lossy(&answer.stdout).trim().parse().ok();
        // Given no name, some versions answer for the caller.
        uid.filter(|_| !name.is_empty()).ok_or(format!("this machine has no user named {name:?}"))
    })
}

fn quota(plan: &NodeConfig, table: &TenantTable) -> Result<Quota, Fault> {
    let total = Size(plan.limit_bytes);
    let limit = table.limit.as_ref().map_or(Ok(total), limit_of)?;
    if let Some(at) = table.limit.as_ref().filter(|_| limit > total) {
        return Err(fault(
            at,
            format!(
                "the tenant's limit ({limit}) is above the store's ({total}){}",
                share_note(at)
            ),
        ));
    }
    let Some(at) = &table.reserve else {
        return Ok(Quota { reserve_bytes: 0, limit_bytes: limit.0 });
    };
    let reserve: Size = quantity(at)?;
    if reserve.0 > plan.pool_bytes() {
        let sum = Size(reserve.0.saturating_add(total.0 - plan.pool_bytes()));
        return Err(fault(
            at,
            format!(
                "the reserves add up to {sum}, above the store's limit ({total}){}",
                share_note(at)
            ),
        ));
    }
    if reserve > limit {
        return Err(fault(
            at,
            format!(
                "the reserve ({reserve}) is above the tenant's limit ({limit}){}",
                share_note(at)
            ),
        ));
    }
    if reserve.0 > 0 && reserve < MIN_LIMIT {
        return Err(too_small(at, reserve));
    }
    Ok(Quota { reserve_bytes: reserve.0, limit_bytes: limit.0 })
}

fn is_share(value: &Spanned<Value>) -> bool {
    value.as_ref().as_str().is_some_and(|text| text.contains('%'))
}

fn share_note(value: &Spanned<Value>) -> String {
    if is_share(value) { format!(". {SHARE_RULE}") } else { String::new() }
}

/// What each of a tenant's percentages comes to.
fn shares(name: &str, table: &TenantTable) -> impl Iterator<Item = String> {
    [("reserve", &table.reserve), ("limit", &table.limit)].into_iter().filter_map(
        move |(key, value)| {
            let size: Size = quantity(value.as_ref().filter(|value| is_share(value))?).ok()?;
            Some(format!("the {key} of tenant {name} is {size}. {SHARE_RULE}"))
        },
    )
}

fn limit_of(value: &Spanned<Value>) -> Result<Size, Fault> {
    let limit = quantity(value)?;
    if limit < MIN_LIMIT { Err(too_small(value, limit)) } else { Ok(limit) }
}

fn too_small(at: &Spanned<Value>, size: Size) -> Fault {
    fault(
        at,
        format!(
            "{size} is below the minimum of {MIN_LIMIT}. A bare number is in bytes: add a unit."
        ),
    )
}

/// A size or a duration, in quotes or as a bare number.
fn quantity<T: FromStr<Err: Display>>(value: &Spanned<Value>) -> Result<T, Fault> {
    let text = match value.as_ref() {
        Value::String(text) => text.clone(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        other => {
            return Err(fault(
                value,
                format!("expected a number or text, not {}", other.type_str()),
            ));
        }
    };
    text.parse().map_err(|error| fault(value, error))
}

/// One spelling for each place, so that duplicates show and a reload knows a socket again.
fn resolve(written: &Spanned<PathBuf>, directory: &Path) -> Result<PathBuf, Fault> {
    let text = written.as_ref().to_string_lossy();
    let has_control = text.contains(char::is_control);
    let (Some(parent), Some(name)) = (written.as_ref().parent(), written.as_ref().file_name())
    else {
        return Err(fault(written, "expected a path that ends in a name"));
    };
    if has_control || text.starts_with('~') || text.trim() != text {
        let why = "a path must have no control character, outer space or leading `~`";
        return Err(fault(written, why));
    }
    let mut path = PathBuf::new();
    for component in directory.join(parent).components() {
        match component {
            Component::ParentDir => _ = path.pop(),
            other => path.push(other),
        }
        path = path.canonicalize().unwrap_or(path);
    }
    Ok(path.join(name))
}
