//! A job's summary as text and as JSON.

use std::fmt;

use collectix::status::Unanswered;
use serde_json::{Value, json};

use super::summary::{Activity, Call, RankStatus, Summary};
use crate::inspect::format::{counted, write_abridged};
use crate::inspect::ranks::Ranks;

/// Ranks that do the same share a row. A ring can still make a row for each rank, and the JSON has them all.
const MAX_ROWS: usize = 128;

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {}: {}", self.job, counted(self.ranks.len(), "rank"))?;
        let mut answering = self.ranks.iter().filter(|(_, rank)| rank.activity.is_ok());
        match answering.find_map(|(rank, status)| Some((rank, status.address?))) {
            Some((rank, address)) => writeln!(f, ", of which rank {rank} listens at {address}")?,
            None => writeln!(f)?,
        }
        let rows = Ranks::by_key(self.ranks.iter().map(|(&rank, status)| (rank, describe(status))));
        let width = rows.iter().take(MAX_ROWS).map(|(ranks, _)| ranks.to_string().len()).max().unwrap_or(0);
        for (ranks, text) in rows.iter().take(MAX_ROWS) {
            let statuses = self.ranks.iter().filter(|&(&rank, _)| ranks.contains(rank));
            let calls = statuses.filter_map(|(_, status)| status.activity.as_ref().ok()?.shown());
            let age = calls.map(|call| call.age).max().map(|age| format!("{age:.1?}")).unwrap_or_default();
            writeln!(f, "  {:width$}  {age:>8}  {text}", ranks.to_string())?;
        }
        if rows.len() > MAX_ROWS {
            writeln!(f, "  and {} more rows, which --json has", rows.len() - MAX_ROWS)?;
        }
        let faults = self.faults.iter().map(|(group, why)| format!("group \"{group}\" has failed: {why}"));
        write_abridged(f, "", faults)?;
        writeln!(f, "straggler: {}", self.straggler.as_ref().map_or("none", |straggler| &straggler.why))
    }
}

impl Activity {
    /// The call that a rank's row is about.
    fn shown(&self) -> Option<&Call> {
        self.current.as_ref().or(self.last.as_ref())
    }
}

fn describe(status: &RankStatus) -> String {
    let activity = match &status.activity {
        Ok(activity) => activity,
        Err(why) => return why.to_string(),
    };
    let Some(Call { record, group, .. }) = activity.shown() else { return "has made no call".to_owned() };
    let seq = record.seq.map(|seq| format!(" #{seq}")).unwrap_or_default();
    let call = format!("{}{seq} on group \"{group}\" at {}", record.call, record.origin);
    let more = match activity.pending {
        0 => return format!("in no call since {call}"),
        1 => String::new(),
        pending => format!(", and {} more", pending - 1),
    };
    match &record.waiting_for[..] {
        [] => format!("in {call}{more}"),
        peers => format!("waiting for {} in {call}{more}", Ranks::from_iter(peers.iter().copied())),
    }
}

impl Summary {
    pub fn to_json(&self) -> Value {
        let call = |Call { record, group, age }: &Call| {
            json!({
                "call": record.call,
                "seq": record.seq,
                "group": group,
                "origin": record.origin,
                "seconds": age.as_secs_f64(),
                "waiting_for": record.waiting_for,
            })
        };
        let rank = |(rank, RankStatus { address, activity }): (&usize, &RankStatus)| {
            let state = match activity {
                Ok(Activity { current: Some(_), .. }) => "in_call",
                Ok(_) => "no_call",
                Err(Unanswered::Silent) => "silent",
                Err(Unanswered::Gone) => "ended",
                Err(_) => "unknown",
            };
            let activity = activity.as_ref().ok();
            json!({
                "rank": rank,
                "address": address,
                "state": state,
                "current": activity.and_then(|activity| activity.current.as_ref().map(call)),
                "pending": activity.map(|activity| activity.pending),
                "last": activity.and_then(|activity| activity.last.as_ref().map(call)),
            })
        };
        let fault = |(group, message): &(String, String)| json!({ "group": group, "message": message });
        json!({
            "job": self.job,
            "ranks": Vec::from_iter(self.ranks.iter().map(rank)),
            "faults": Vec::from_iter(self.faults.iter().map(fault)),
            "straggler": self.straggler.as_ref().map(|straggler| json!({ "ranks": straggler.ranks, "why": straggler.why })),
        })
    }
}
