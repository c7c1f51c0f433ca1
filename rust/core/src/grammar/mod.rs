//! Structured output: which tokens a grammar allows next. The parsing itself is llguidance's.
//!
//! A request with a grammar follows the constrained model: at each position, the target's logits with those of all
//! other tokens at −∞. Where the grammar leaves no choice of text, it allows only the tokenizer's own spelling of that
//! text. Such a token is *forced*.
//!
//! Drafts are exact whether or not they obey the grammar, since the verifier sees the masked logits. They obey it so
//! that they are accepted.

mod compiler;
mod constraint;
mod tokens;

pub use compiler::Compiler;
pub use constraint::{Constraint, Mask};
pub use tokens::{Encode, Tokens};
