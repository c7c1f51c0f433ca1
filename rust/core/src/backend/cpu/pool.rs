//! A fork-join pool for regions of a few microseconds, of which a step has well over a hundred.
//!
//! Each thread starts on its own contiguous share of the tasks, so that its prefetching runs on from one
//! task into the next, and then steals from the far end of the others' shares. The caller never waits
//! for a worker that has claimed nothing: a worker that is asleep, descheduled, or missing after a
//! `fork` costs only its share of the speed.
//!
//! Loading uses rayon, but a step does not. rayon puts a caller from outside its pool to sleep for each region, and on
//! two cores of an EPYC the products of a 135M model at 4 bits then took 1.6 times as long. From inside its pool they
//! took only 2% longer, but a step runs on the engine's thread or on a Python caller's, whose state it needs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Waiting threads spin this many times between offers of their core to other processes.
const SPINS: usize = 200;
/// An idle worker sleeps after this long.
const PATIENCE: Duration = Duration::from_micros(400);

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// One thread's unclaimed tasks, as `next << 32 | end`, on a cache line of its own.
#[repr(align(128))]
#[derive(Default)]
struct Share {
    tasks: AtomicU64,
    asleep: AtomicBool,
}

#[derive(Default)]
struct State {
    shares: Vec<Share>,
    /// Points to the caller's `Job`, for as long as `unfinished` is above zero.
    job: AtomicPtr<()>,
    unfinished: AtomicUsize,
    epoch: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

pub(super) struct Pool {
    state: Arc<State>,
    workers: Vec<Thread>,
    busy: Mutex<()>,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let shares = (0..threads).map(|_| Share::default()).collect();
        let state = Arc::new(State { shares, ..State::default() });
        let mut pool = Self { state, workers: Vec::new(), busy: Mutex::new(()) };
        for index in 1..threads {
            let state = pool.state.clone();
            let worker = thread::Builder::new().name(format!("dspark-{index}")).spawn(move || state.serve(index));
            let worker =
                worker.map_err(|e| Error::Device(format!("cannot start {threads} threads ({e}); ask for fewer")))?;
            pool.workers.push(worker.thread().clone());
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.state.shares.len()
    }

    /// Calls `job` once with each index below `tasks`, and returns when all calls have.
    pub fn run(&self, tasks: usize, job: Job) {
        let turn = (tasks > 1 && self.threads() > 1).then(|| self.busy.try_lock().ok()).flatten();
        let Some(turn) = turn else { return (0..tasks).for_each(job) };
        assert!(u32::try_from(tasks).is_ok());
        let state = &self.state;
        state.job.store((&raw const job).cast_mut().cast(), Relaxed);
        state.unfinished.store(tasks, Relaxed);
        let bound = |index: usize| (tasks * index).div_ceil(self.threads()) as u64;
        for (index, share) in state.shares.iter().enumerate() {
            share.tasks.store(bound(index) << 32 | bound(index + 1), Release);
        }
        self.wake();
        state.drain(0);
        while !spin_until(|| state.unfinished.load(Acquire) == 0) {}
        let panicked = state.panicked.swap(false, Relaxed);
        drop(turn);
        assert!(!panicked, "a CPU kernel panicked");
    }

    /// Calls `job` with each row of `data` and its index; on several threads if `work`, in elements touched
    /// by the whole call, is worth waking them.
    pub fn rows<T: Send>(&self, data: &mut [T], width: usize, work: usize, job: impl Fn(usize, &mut [T]) + Sync) {
        let rows = data.len().checked_div(width).unwrap_or(0);
        let tasks = (work / 8192).clamp(1, 4 * self.threads()).min(rows);
        let data = Disjoint::new(data);
        self.run(tasks, &|task| {
            for row in rows * task / tasks..rows * (task + 1) / tasks {
                // SAFETY: each row belongs to one task.
                job(row, unsafe { data.slice(row * width, width) });
            }
        });
    }

    fn wake(&self) {
        self.state.epoch.fetch_add(1, SeqCst);
        for (share, worker) in self.state.shares[1..].iter().zip(&self.workers) {
            if share.asleep.load(SeqCst) && share.asleep.swap(false, SeqCst) {
                worker.unpark();
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.state.closed.store(true, SeqCst);
        self.wake();
    }
}

impl State {
    fn serve(&self, index: usize) {
        loop {
            let seen = self.epoch.load(SeqCst);
            if self.closed.load(SeqCst) {
                return;
            }
            self.drain(index);
            let idle = Instant::now();
            while !spin_until(|| self.epoch.load(Acquire) != seen) {
                if idle.elapsed() > PATIENCE {
                    self.shares[index].asleep.store(true, SeqCst);
                    if self.epoch.load(SeqCst) == seen {
                        thread::park();
                    }
                }
            }
        }
    }

    fn drain(&self, index: usize) {
        let mut finished = 0;
        for step in 0..self.shares.len() {
            let share = &self.shares[(index + step) % self.shares.len()];
            while let Some(task) = share.claim(step == 0) {
                // SAFETY: a claimed task keeps `unfinished` above zero, so `run` has not returned, and the
                // claim acquired its store of the job.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| job(task))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.fetch_sub(finished, Release);
        }
    }
}

impl Share {
    fn claim(&self, from_front: bool) -> Option<usize> {
        let split = |tasks: u64| (tasks >> 32, tasks & 0xffff_ffff);
        let before = self.tasks.fetch_update(AcqRel, Acquire, |tasks| {
            let (next, end) = split(tasks);
            (next < end).then(|| if from_front { tasks + (1 << 32) } else { tasks - 1 })
        });
        let (next, end) = split(before.ok()?);
        Some(if from_front { next } else { end - 1 } as usize)
    }
}

/// Spins briefly, and yields the core if `ready` still does not hold.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

/// A slice that tasks write to at once, each in its own places.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    owner: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: `slice` leaves it to its callers to keep threads apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), owner: std::marker::PhantomData }
    }

    /// # Safety
    /// No other live slice overlaps this one.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn slice(&self, at: usize, len: usize) -> &mut [T] {
        assert!(at + len <= self.len);
        // SAFETY: in bounds, as just checked, and unshared, as the caller promises.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) }
    }
}
