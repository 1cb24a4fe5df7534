#include "layers/read/decoder.h"

#include <zstd.h>

#include "layers/read/frame_cache.h"

#define MAX_FRAME_BYTES (MAX_FRAME_PAGES * PAGE_BYTES)
#define SPAN_BYTES (2 * MAX_FRAME_BYTES)

/* Mostly untouched address space: each buffer is used only as far as the frames are long. */
struct decoder {
	ZSTD_DCtx *zstd;
	bool demands_checksums;

	/* Stored bytes: of neighbouring frames read at once, and of one that lies elsewhere. */
	struct section span;
	uint8_t span_bytes[SPAN_BYTES];
	uint8_t lone_bytes[MAX_FRAME_BYTES];
};

/* One call's work. */
struct request {
	struct decoder *decoder;
	struct encoding *encoding;
	const struct page_location *end;
	struct reader_counts *counts;
	const struct read_mode *mode;
};

struct decoder *decoder_new(void)
{
	struct decoder *decoder = malloc(sizeof(*decoder));

	if (!decoder)
		return NULL;
	memset(decoder, 0, offsetof(struct decoder, span_bytes));
	decoder->zstd = ZSTD_createDCtx();
	if (!decoder->zstd)
		free(TAKE_PTR(decoder));
	return decoder;
}

void decoder_free(struct decoder *decoder)
{
	if (decoder)
		ZSTD_freeDCtx(decoder->zstd);
	free(decoder);
}

void decoder_demand_checksums(struct decoder *decoder)
{
	decoder->demands_checksums = true;
}

/* The frame of @location and those that directly follow it and are wanted too. */
static struct section span_from(const struct request *request, const struct page_location *location)
{
	struct section span = { location->frame.offset, 0 };

	for (; location < request->end; location++)
		if (location->frame.offset == span.offset + span.size &&
		    span.size + location->frame.size <= SPAN_BYTES)
			span.size += location->frame.size;
	return span;
}

static int fetch_frame(const struct request *request, const struct page_location *location,
		       const uint8_t **bytes, struct layerfs_error *err)
{
	struct decoder *decoder = request->decoder;
	const struct frame_entry *frame = &location->frame;
	struct section span = decoder->span;
	uint8_t *buf = decoder->span_bytes;

	if (frame->offset < span.offset || frame->offset + frame->size > span.offset + span.size) {
		int ret;

		span = span_from(request, location);
		if (span.size == frame->size)
			buf = decoder->lone_bytes;
		else
			decoder->span = span;
		ret = encoding_read(request->encoding, buf, span.size, span.offset, request->mode,
				    err);
		if (ret < 0)
			return ret;
		request->counts->stored_bytes_read += span.size;
	}
	*bytes = buf + (frame->offset - span.offset);
	return 0;
}

/* A frame's stored bytes, with all that it takes to unpack them. */
struct packed_frame {
	const struct request *request;
	const struct page_location *location;
	const uint8_t *bytes;
	struct layerfs_error *err;
};

static bool is_raw(const struct page_location *location)
{
	return location->frame.size == location->frame_pages * PAGE_BYTES;
}

static int unpack(void *context, uint8_t *pages)
{
	const struct packed_frame *packed = context;
	const struct frame_entry *frame = &packed->location->frame;
	struct decoder *decoder = packed->request->decoder;
	size_t len = packed->location->frame_pages * PAGE_BYTES;

	packed->request->counts->frames_decoded++;
	if (decoder->demands_checksums &&
	    frame_checksum(packed->bytes, frame->size) != frame->checksum)
		return error_set(packed->err, -EBADMSG, "its frame is damaged");
	if (is_raw(packed->location))
		memcpy(pages, packed->bytes, len);
	else if (ZSTD_decompressDCtx(decoder->zstd, pages, len, packed->bytes, frame->size) != len)
		return error_set(packed->err, -EBADMSG, "its frame does not decompress");
	return 0;
}

/* How many pages from @location on are in the same frame. A damaged table may list it two ways. */
static size_t count_in_frame(const struct request *request, const struct page_location *location)
{
	const struct page_location *next = location + 1;

	while (next < request->end && next->frame.offset == location->frame.offset &&
	       next->frame_pages == location->frame_pages)
		next++;
	return (size_t)(next - location);
}

/* Whether the frame is wanted all at once, and never again. */
static bool needs_no_cache(const struct frame_order *order)
{
	if (order->locations->frame.is_shared || order->count != order->locations->frame_pages)
		return false;
	for (size_t i = 0; i < order->count; i++)
		if (order->locations[i].slot != i ||
		    order->pages[i] != order->pages[0] + i * PAGE_BYTES)
			return false;
	return true;
}

static int decode_frame(const struct request *request, const struct frame_order *order,
			struct layerfs_error *err)
{
	struct packed_frame packed = { request, order->locations, .err = err };
	bool is_direct = needs_no_cache(order);
	int ret;

	if (!is_direct && frame_cache_take(order))
		return 0;
	ret = fetch_frame(request, order->locations, &packed.bytes, err);
	if (ret < 0)
		return ret;
	return is_direct ? unpack(&packed, order->pages[0])
			 : frame_cache_fill(order, unpack, &packed);
}

int decoder_decode(struct decoder *decoder, struct encoding *encoding,
		   const struct page_location *locations, uint8_t *const *pages, size_t count,
		   struct reader_counts *counts, const struct read_mode *mode,
		   struct layerfs_error *err)
{
	const struct request request = { decoder, encoding, locations + count, counts, mode };

	decoder->span = (struct section){ 0 };
	for (size_t done = 0; done < count;) {
		const struct frame_order order = {
			.serial = encoding->serial,
			.demands_checksum = decoder->demands_checksums,
			.count = count_in_frame(&request, locations + done),
			.locations = locations + done,
			.pages = pages + done,
		};
		int ret = decode_frame(&request, &order, err);

		if (ret < 0)
			return ret;
		done += order.count;
	}
	return 0;
}
