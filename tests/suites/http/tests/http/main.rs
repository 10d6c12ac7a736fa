mod bodies;
mod errors;
mod layer;
mod nesting;
mod repeats;
mod reports;
mod responses;
