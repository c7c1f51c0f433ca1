//! The requests that have not started or were preempted, in a line for each caller.

use std::collections::{BTreeMap, HashMap};

use super::{CallerId, Request};

#[derive(Default)]
pub(super) struct WaitQueue {
    /// No line is empty.
    lines: BTreeMap<CallerId, Line>,
    owners: HashMap<u64, CallerId>,
    last_ticket: u64,
}

struct Line {
    /// The requests by id, which is the order of their arrival.
    requests: BTreeMap<u64, Request>,
    /// Among callers with equally many requests running, the lowest ticket goes first. A caller draws a new ticket
    /// whenever one of its requests starts.
    ticket: u64,
}

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.owners.len()
    }

    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    /// Puts a request in its caller's line. One that was preempted in the middle of its answer jumps other callers.
    pub fn push(&mut self, request: Request) {
        self.last_ticket += 1;
        let ticket = if request.generated() > 0 { 0 } else { self.last_ticket };
        self.owners.insert(request.id, request.caller);
        let line = self.lines.entry(request.caller).or_insert_with(|| Line { requests: BTreeMap::new(), ticket });
        line.ticket = line.ticket.min(ticket);
        line.requests.insert(request.id, request);
    }

    /// Returns the request that should start next: the oldest of the caller that has the fewest running. `running`
    /// gives `None` for a caller that is to be passed over.
    pub fn next(&self, running: impl Fn(CallerId) -> Option<usize>) -> Option<&Request> {
        let ranked = self.lines.iter().filter_map(|(&caller, line)| Some((running(caller)?, line)));
        let (_, line) = ranked.min_by_key(|&(running, line)| (running, line.ticket))?;
        line.requests.values().next()
    }

    pub fn get(&self, id: u64) -> &Request {
        &self.lines[&self.owners[&id]].requests[&id]
    }

    pub fn get_mut(&mut self, id: u64) -> &mut Request {
        let line = self.owners.get(&id).and_then(|caller| self.lines.get_mut(caller));
        line.and_then(|line| line.requests.get_mut(&id)).expect("the request is waiting")
    }

    /// Takes out a request that starts, and sends its caller to the back.
    pub fn start(&mut self, id: u64) -> Request {
        let request = self.remove(id).expect("the request is waiting");
        if let Some(line) = self.lines.get_mut(&request.caller) {
            self.last_ticket += 1;
            line.ticket = self.last_ticket;
        }
        request
    }

    pub fn remove(&mut self, id: u64) -> Option<Request> {
        let caller = self.owners.remove(&id)?;
        let line = self.lines.get_mut(&caller)?;
        let request = line.requests.remove(&id);
        if line.requests.is_empty() {
            self.lines.remove(&caller);
        }
        request
    }

    /// Takes out all the requests of the chosen callers.
    pub fn remove_callers(&mut self, is_chosen: impl Fn(CallerId) -> bool) -> Vec<Request> {
        let lines = self.lines.extract_if(.., |&caller, _| is_chosen(caller));
        let requests: Vec<_> = lines.flat_map(|(_, line)| line.requests.into_values()).collect();
        for request in &requests {
            self.owners.remove(&request.id);
        }
        requests
    }
}
