// The default ids hash the checkout's path, and the bundle must be the same in any checkout.
module.exports = { optimization: { moduleIds: "natural", chunkIds: "natural" } };
