#include "layers/remote/backends/unsealer.h"

#define CHUNK_BYTES sizeof(struct sealed_chunk)

/* Every chunk has a salt, so a damaged one costs only itself. */
static int use_salt(struct unsealer *unsealer, struct layerfs_error *err)
{
	const struct remote_object *object = unsealer->object;
	const uint8_t *salt = unsealer->chunk.salt;
	struct file_key key;

	if (unsealer->cipher.context && memcmp(unsealer->cipher.salt, salt, SALT_BYTES) == 0)
		return 0;
	return file_key_derive(&object->seal.key, object->path, salt, &key, err)
		       ?: cipher_begin(&unsealer->cipher, &key, err);
}

/* Hands on what was asked for of the chunk, or all that a server sends which ignores ranges. */
static int deliver(struct unsealer *unsealer, uint64_t offset, struct layerfs_error *err)
{
	const struct range_read *plain = unsealer->plain;
	const uint64_t end = offset + CHUNK_DATA_BYTES;

	for (; unsealer->next_plain_range < plain->count; unsealer->next_plain_range++) {
		const struct section range = plain->ranges[unsealer->next_plain_range];
		uint64_t from =
			unsealer->stored.ranges_ignored ? offset : MAX(offset, range.offset);
		uint64_t to = MIN(end, section_end(range));
		int ret = from < to ? plain->take(plain->context, from,
						  unsealer->chunk.data + (from - offset),
						  (size_t)(to - from), err)
				    : 0;

		if (ret < 0 || section_end(range) > end)
			return ret;
	}
	return 0;
}

/*
 * A damaged chunk of a layer goes on as zeros. Those fail their hashes like any wrong bytes, which
 * spares the frames around them. Only where the length is asked for is that no answer.
 */
static int open_chunk(struct unsealer *unsealer, uint64_t number, struct layerfs_error *err)
{
	const bool may_be_damaged =
		unsealer->plain->file_size != UNKNOWN_SIZE &&
		string_starts(unsealer->object->path, store_area_name(AREA_LAYERS));
	uint64_t length;
	int ret = use_salt(unsealer, err);

	if (ret < 0)
		return ret;
	if (!chunk_open(&unsealer->cipher, &unsealer->chunk, number, &length))
		ret = may_be_damaged ? 0 : error_set(err, -EBADMSG, "its ciphertext is damaged");
	else if (unsealer->stored.file_size != UNKNOWN_SIZE &&
		 unsealer->stored.file_size != sealed_size(length))
		ret = error_set(err, -EBADMSG, "its ciphertext is not as long as it says");
	else
		ret = range_read_check_size(unsealer->plain, length, err);
	return ret < 0 ? ret : deliver(unsealer, number * CHUNK_DATA_BYTES, err);
}

/* Like the decoder of ranges, it takes only bytes that go on from where it is. */
static int take(void *context, uint64_t offset, const uint8_t *bytes, size_t len,
		struct layerfs_error *err)
{
	struct unsealer *unsealer = context;

	if (offset == 0 && unsealer->stored.ranges_ignored)
		unsealer->next_byte = 0;
	while (unsealer->next_range < unsealer->stored.count && unsealer->next_byte >= offset &&
	       unsealer->next_byte - offset < len) {
		const size_t skipped = (size_t)(unsealer->next_byte - offset);
		const size_t filled = unsealer->next_byte % CHUNK_BYTES;
		const size_t step = MIN(len - skipped, CHUNK_BYTES - filled);
		int ret = 0;

		memcpy((uint8_t *)&unsealer->chunk + filled, bytes + skipped, step);
		if (filled + step == CHUNK_BYTES)
			ret = open_chunk(unsealer, unsealer->next_byte / CHUNK_BYTES, err);
		if (ret < 0)
			return ret;
		unsealer->next_byte += step;
		if (unsealer->next_byte == section_end(unsealer->ranges[unsealer->next_range]) &&
		    ++unsealer->next_range < unsealer->stored.count)
			unsealer->next_byte = unsealer->ranges[unsealer->next_range].offset;
	}
	return 0;
}

void unsealer_start(struct unsealer *unsealer, const struct remote_object *object,
		    struct range_read *read)
{
	struct section *ranges = unsealer->ranges;
	size_t count = 0;

	*unsealer = (struct unsealer){ .object = object, .plain = read };
	for (size_t i = 0; i < read->count; i++) {
		uint64_t start = read->ranges[i].offset / CHUNK_DATA_BYTES * CHUNK_BYTES;

		if (count == 0 || start > section_end(ranges[count - 1]))
			ranges[count++].offset = start;
		ranges[count - 1].size =
			sealed_size(section_end(read->ranges[i])) - ranges[count - 1].offset;
	}
	unsealer->next_byte = ranges[0].offset;
	unsealer->stored =
		(struct range_read){ ranges, count,
				     read->file_size == UNKNOWN_SIZE ? UNKNOWN_SIZE
								     : sealed_size(read->file_size),
				     take, .context = unsealer };
}

int unsealer_finish(struct unsealer *unsealer, int result, struct layerfs_error *err)
{
	cipher_end(&unsealer->cipher);
	unsealer->plain->ranges_ignored = unsealer->stored.ranges_ignored;
	if (result == 0 && unsealer->next_range < unsealer->stored.count)
		return error_set(err, REMOTE_AWAY, "the answer lacks bytes that were asked for");
	return result;
}
