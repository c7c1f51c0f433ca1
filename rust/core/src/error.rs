//! The crate's one error type. Messages give what was received, what was expected and the remedy.

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller passed a bad argument.
    #[error("{0}")]
    Invalid(String),
    /// A file is missing, damaged or at odds with its config.
    #[error("{0}")]
    Checkpoint(String),
    /// A well-formed model uses something that is not implemented.
    #[error("{0}")]
    Unsupported(String),
    /// The device could not do the work.
    #[error("{0}")]
    Device(String),
    /// An allocation failed. The same work may succeed once other requests have let go of their memory.
    #[error("{0}")]
    OutOfMemory(Box<dyn std::error::Error + Send + Sync>),
    /// Code supplied by the caller failed. The caller gets its own error back.
    #[error("{0}")]
    Callback(Box<dyn std::error::Error + Send + Sync>),
    /// The engine was closed before the call, or while the call was waiting.
    #[error("this LLM has been closed; make a new one")]
    Closed,
    /// Our own code panicked.
    #[error("dspark failed inside, which is a bug that we would like to hear of: {0}")]
    Panic(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns the named [`Error`] variant, with a formatted message, unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $variant:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$variant(format!($($message)+)).into());
        }
    };
}
