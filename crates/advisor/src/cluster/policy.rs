//! Describes what a scheduler's rules mean for a waiting job, apart from whether there is room for it.

use super::request::Fix;

/// What the rules of the scheduler and the site say about one job.
#[derive(Default)]
pub struct Policy {
    pub hindrances: Vec<Hindrance>,
    /// Changes to the job that its scheduler's module has worked out, the best one first.
    pub advice: Vec<Fix>,
    /// When the scheduler expects to start the job, in its local time.
    pub expected_start: Option<String>,
    /// Further sentences for the user.
    pub notes: Vec<String>,
}

/// One rule that keeps a job from starting, or may do so.
pub struct Hindrance {
    pub outlook: Outlook,
    /// The cause, worded to follow a colon, such as `it is held by its owner`.
    pub cause: String,
    pub fix: Option<Fix>,
}

/// What becomes of a hindrance if the user only waits. The variants go from the least serious to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outlook {
    /// It may delay the job although there is room, and we cannot tell whether it does. Its cause is worded to follow
    /// "depends on".
    MayDelay,
    /// The job's turn has not come. That says little if there is no room either.
    Queued,
    /// It has met a limit whose figures we do not have. That ends when other jobs end, unless it exceeds the limit alone.
    AtLimit,
    /// It ends when other jobs end, or at a known time.
    Passes,
    /// It ends when a person ends it, as a hold does.
    NeedsPerson,
    /// The scheduler holds the job back, and we cannot tell whether that will end.
    Unclear,
    /// The job cannot start as it is.
    Never,
}

impl Hindrance {
    /// Makes a hindrance for which we have no fix.
    pub fn new(outlook: Outlook, cause: impl Into<String>) -> Self {
        Self { outlook, cause: cause.into(), fix: None }
    }

    /// Adds a fix, from its explanation and the text to paste.
    pub fn with_fix(self, what: &str, paste: String) -> Self {
        Self { fix: Some(Fix::new(what, paste)), ..self }
    }
}

impl Policy {
    /// Makes a policy that has these hindrances, and nothing else to say.
    pub fn of(hindrances: impl IntoIterator<Item = Hindrance>) -> Self {
        Self { hindrances: hindrances.into_iter().collect(), ..Self::default() }
    }

    /// Returns the first of the hindrances with the gravest outlook.
    pub fn gravest(&self) -> Option<&Hindrance> {
        self.hindrances.iter().rev().max_by_key(|hindrance| hindrance.outlook)
    }
}
