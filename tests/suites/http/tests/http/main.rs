mod bodies;
mod errors;
mod layer;
mod repeats;
mod responses;
