"""The names under which the APIs carry media, each with the tokens that an estimate allows it."""

_IMAGE, _CLIP = 1024, 8192

# A chat's parts of these types hold the item in a field of the same name.
CHAT_MEDIA = {"image_url": _IMAGE, "video_url": _CLIP, "audio_url": _CLIP, "input_audio": _CLIP}
MEDIA_TYPES = (*CHAT_MEDIA, "image", "input_image")  # with those of messages and of responses
# Fields at the top of a body that has a bare prompt.
PROMPT_MEDIA = {
    "image_data": _IMAGE,
    **dict.fromkeys(("video_data", "audio_data", "prompt_embeds", "input_embeds"), _CLIP),
}
MEDIA_FIELDS = {
    **CHAT_MEDIA,
    **PROMPT_MEDIA,
    **dict.fromkeys(("image", "images", "image_embeds", "image_pil", "multimodal_data"), _IMAGE),
    **dict.fromkeys(("audio_embeds", "video_embeds", "ref_audio", "file", "file_data"), _CLIP),
}
