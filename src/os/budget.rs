//! One deadline for all the waits of a scheduler's event.
//!
//! Each wait has a timeout of its own, but several in a row could outlast the time that the scheduler
//! allows for the event. So each wait is cut to what is left of the event's budget.

use std::cell::Cell;
use std::time::{Duration, Instant};

thread_local! {
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Runs `body`, whose waits on this thread may together take `limit`. An enclosing budget still applies.
pub fn within<T>(limit: Duration, body: impl FnOnce() -> T) -> T {
    /// Puts the enclosing deadline back, even if `body` panics.
    struct Restore(Option<Instant>);
    impl Drop for Restore {
        fn drop(&mut self) {
            DEADLINE.set(self.0);
        }
    }
    let _restore = Restore(DEADLINE.replace(Some(Instant::now() + cap(limit))));
    body()
}

/// Returns `timeout`, or the rest of this thread's budget if that is shorter.
pub fn cap(timeout: Duration) -> Duration {
    DEADLINE.get().map_or(timeout, |deadline| timeout.min(deadline.saturating_duration_since(Instant::now())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inner_budget_cannot_extend_the_outer_one_and_neither_outlasts_its_body() {
        let (minute, hour) = (Duration::from_secs(60), Duration::from_secs(3600));
        assert!(within(minute, || within(hour, || cap(hour))) <= minute);
        assert_eq!(within(Duration::ZERO, || cap(hour)), Duration::ZERO);
        assert_eq!(cap(hour), hour);
    }
}
